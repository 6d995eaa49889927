"""Embedding tables as NVIDIA's Sparse Operation Kit dumps them: a file of keys, one of weights, and one a slot."""

import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

import msgspec

from ckptfs.adapters import registry
from ckptfs.adapters.dtypes import itemsize
from ckptfs.adapters.layout import MODEL, OPTIMIZER, Adapter, Checkpoint, Layout, Member, Part, Source, Span, Tensor
from ckptfs.errors import FormatError, Truncated

FORMAT = "sok"

HEADER_BYTES = 296
ROUND_BYTES = 64 << 20  # a large table is appended in rounds of as many whole rows as fit in this, for each GPU
# The table's name, the kind of file, the slot's name and the dtype. Names are padded with spaces.
_HEADER = re.compile(rb"[^\0-\x1f]{256}\0\0\0(?P<kind>[\0-\2])(?P<slot>[^\0-\x1f]{32})\0\0\0(?P<dtype>[\0-\6])")
_KINDS = "key", "weight", "slot"
_DTYPES = "int32", "int64", "uint32", "uint64", "float16", "float32", "float64"


def claims(source: Source) -> bool:
    return bool(_HEADER.match(source.read(0, HEADER_BYTES)))


def inspect(source: Source) -> Layout:
    """One flat array: its width follows only from the number of keys, which is in another file."""
    if not (header := _HEADER.match(source.read(0, HEADER_BYTES))):
        raise FormatError("has no Sparse Operation Kit header")
    kind, dtype = _KINDS[header["kind"][0]], _DTYPES[header["dtype"][0]]
    length = source.size - HEADER_BYTES
    count, rest = divmod(length, itemsize(dtype))
    if rest or not count:  # SOK refuses to dump an empty table
        raise Truncated("is cut short: it ends before a whole number of values")
    tensor = Tensor("", kind, dtype, (count,), (Part(HEADER_BYTES, length),))
    key = header["slot"].decode(errors="replace").strip() or kind
    return Layout(FORMAT, (tensor,), (Span(HEADER_BYTES, length, itemsize(dtype), key),))


def ends_a_round(length: int, row_bytes: int) -> bool:
    """Whether a dump that stopped between two rounds can have left this many bytes of rows."""
    return 0 < row_bytes <= ROUND_BYTES and length % (ROUND_BYTES // row_bytes * row_bytes) == 0


def join(members: Mapping[str, Member]) -> Iterator[Checkpoint]:
    """One checkpoint for each directory of tables, which is what `sok.load` takes."""
    folders: dict[str, dict[str, dict[str, str]]] = {}
    for name, member in members.items():
        folder, base = posixpath.split(name)
        table, _, column = base.partition("-")  # SOK replaces all punctuation in a table's name
        if member.format == FORMAT and column:
            folders.setdefault(folder, {}).setdefault(table, {})[column] = name
    for folder, tables in folders.items():
        found = [_table(folder, table, columns, members) for table, columns in sorted(tables.items())]
        summary = filter(members.__contains__, [posixpath.join(folder, "meta_info")])
        yield Checkpoint(
            folder,
            FORMAT,
            files=(*(name for table in found for name in table.files), *summary),
            tensors=tuple(tensor for table in found for tensor in table.tensors),
            problem="; ".join(table.problem for table in found if table.problem),
            incomplete="; ".join(table.incomplete for table in found if table.incomplete),
        )


def _table(folder: str, table: str, columns: Mapping[str, str], members: Mapping[str, Member]) -> Checkpoint:
    found = Checkpoint(folder, FORMAT, tuple(sorted(columns.values())))
    flat = {column: tensor for column, name in sorted(columns.items()) for tensor in members[name].layout().tensors}
    cut = [f"{name} is cut short" for column, name in sorted(columns.items()) if column not in flat]
    for column in ("key", "weight"):
        name = posixpath.join(folder, f"{table}-{column}")
        if column not in flat or flat[column].name != column:
            return replace(found, incomplete=f"{name} is {'cut short or damaged' if name in members else 'missing'}")

    def shaped(column: str, group: str, name: str, *shape: int) -> Tensor:
        tensor = msgspec.structs.replace(flat[column], group=group, name=f"{table}.{name}", shape=shape)
        return registry.in_file(tensor, columns[column])

    (rows,) = flat["key"].shape
    width, rest = divmod(flat["weight"].shape[0], rows)
    if rest:
        return replace(found, incomplete=f"{columns['weight']} does not have a row for each of its {rows:,} keys")
    tensors = [shaped("key", MODEL, "keys", rows), shaped("weight", MODEL, "values", rows, width)]
    stale = []
    for column in sorted(flat.keys() - {"key", "weight"}):
        (count,), size = flat[column].shape, itemsize(flat[column].dtype)
        if flat[column].name == "slot" and flat[column].shape == flat["weight"].shape:
            tensors.append(shaped(column, OPTIMIZER, column.replace("-", "."), rows, width))
        elif count < rows * width and ends_a_round(count * size, width * size):
            cut.append(f"{columns[column]} is cut short")
        else:
            stale.append(f"{columns[column]} is left out: it does not have the table's {rows:,} rows")
    return replace(found, tensors=tuple(tensors), problem="; ".join(stale), incomplete="; ".join(cut))


ADAPTER = Adapter(FORMAT, claims, inspect, join=join)
