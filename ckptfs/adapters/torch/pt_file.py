"""torch.save: the zip format, the two formats before 1.6, and the zips laid end to end of a .distcp file."""

import functools
import re
import struct
from collections.abc import Generator, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from ckptfs.adapters import limits, metadata
from ckptfs.adapters.arrays import bind, to_numpy
from ckptfs.adapters.containers import unpickle, zip_reader
from ckptfs.adapters.dtypes import number_width
from ckptfs.adapters.layout import MAX_HEADER_BYTES, MAX_TENSORS, Adapter, Layout, Source, Span, Stream, Tensor
from ckptfs.adapters.sources import Slice
from ckptfs.adapters.torch import tar_file, writer
from ckptfs.adapters.torch.decoders import DECODERS, embedded_part, view_part
from ckptfs.adapters.torch.pickled_tensors import Embedded, Omitted, Storage, TensorView, fold
from ckptfs.adapters.torch.training_state import NamedTensor, describe, name_tensors
from ckptfs.errors import FormatError, Truncated

FORMAT = "torch"
# Each archive of such a file is a group named by its offset, and `detail` has the archives that hold one scalar.
CONCATENATED = "distcp"

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_PICKLED_NUMBER = b"\x8a\x0a" + _MAGIC_NUMBER.to_bytes(10, "little") + b"."
_LEGACY_MAGICS = (
    b"L%dL\n." % _MAGIC_NUMBER,
    *(bytes([0x80, protocol]) + _PICKLED_NUMBER for protocol in (2, 3)),
    *(bytes([0x80, protocol, 0x95]) + struct.pack("<Q", len(_PICKLED_NUMBER)) + _PICKLED_NUMBER for protocol in (4, 5)),
)
_PICKLE_NAME = re.compile(r"[^/]*/data\.pkl")
# What else may come first in an archive that was unzipped and zipped again.
_OTHER_NAME = re.compile(r"[^/]+/(|data/\d*|version|byteorder|constants\.pkl|code/|\.data/.*|\.format_version)")
_RECORD_START = re.compile(b"|".join((zip_reader.DESCRIPTOR_MAGIC, zip_reader.LOCAL_MAGIC, zip_reader.CENTRAL_MAGIC)))
_STORAGE_REFERENCE = re.compile(rb"t(?:r....|q.|\x94)Q", re.DOTALL)  # a tuple, memoized, made a persistent id
_SMALLEST_TENSOR_BYTES = 20
_MAX_ARCHIVES = 200_000
_SHARDED_CLASSES = (".DTensor", ".ShardedTensor")


@dataclass(frozen=True)
class _PickleContents:
    """What the pickle says, before it is known where the storages lie."""

    tensors: list[NamedTensor]
    storages: dict[str, Storage]
    owners: dict[str, NamedTensor]  # by storage: the first tensor in it
    root: Any
    end: int  # of the pickle

    def span(self, key: str, offset: int) -> Span:
        group, name, leaf = self.owners.get(key, ("", "", None))
        width = number_width(leaf.dtype) if isinstance(leaf, TensorView) else 1
        return Span(offset, self.storages[key].length, width, f"{group}/{name}" if group else name)


def claims(source: Source) -> bool:
    head = source.read(0, 32)
    if len(head) >= 4 and any(magic.startswith(head[: len(magic)]) for magic in _LEGACY_MAGICS):
        return True
    first = zip_reader.first_name(source)
    if first is None:
        return tar_file.claims(source)
    if zip_reader.is_torch_archive(source) or _PICKLE_NAME.fullmatch(first):
        return True
    if _OTHER_NAME.fullmatch(first):
        with suppress(FormatError):
            name = f"{first.partition('/')[0]}/data.pkl"
            found = {entry.name for entry in zip_reader.members(source, (name, "/version"))}
            return name in found and len(found) > 1
    return False


def inspect(source: Source) -> Layout:
    if source.read(0, 4) != zip_reader.LOCAL_MAGIC:
        return _inspect_tar(source) if tar_file.claims(source) else _inspect_legacy(source)
    ends = [source.size]
    while (directory := zip_reader.last_directory(Slice(source, 0, ends[-1]))) and directory.base:
        ends.append(directory.base)
        if len(ends) > _MAX_ARCHIVES:
            raise FormatError(f"has more than {_MAX_ARCHIVES:,} archives")
    budget = unpickle.Budget()
    if len(ends) == 1 or directory is None:
        return _inspect_zip(source, 0, source.size, budget)
    tensors: list[Tensor] = []
    spans: list[Span] = []
    values: dict[str, Any] = {}
    problem = ""
    for index, (start, end) in enumerate(zip([0, *ends[:0:-1]], ends[::-1], strict=True)):
        layout = _inspect_zip(source, start, end, budget)
        tensors += [
            replace(tensor, group=str(start), name=".".join(filter(None, (tensor.group, tensor.name))))
            for tensor in layout.tensors
        ]
        spans += [_of_archive(span, index) for span in layout.spans]
        values |= {str(start): value for value in (layout.detail or {}).values()}
        problem = problem or layout.problem
        if len(tensors) > MAX_TENSORS:
            break
    return Layout(CONCATENATED, tuple(tensors), tuple(spans), detail=values, problem=problem)


def outline(stream: Stream) -> Iterator[Span]:
    head = stream.read(0, 4)
    if head == zip_reader.LOCAL_MAGIC:
        offset, index = 0, 0
        while offset := (yield from _outline_zip(stream, offset, index)):
            index += 1
    elif any(magic[:4] == head and stream.read(0, len(magic)) == magic for magic in _LEGACY_MAGICS):
        saved, places, _ = _read_legacy(stream)
        yield from _spans(saved, places)


def _check_tensor_count(pickled: Source) -> None:
    """Views share a storage, so the members of an archive do not tell how many tensors it has."""
    if pickled.size > _SMALLEST_TENSOR_BYTES * MAX_TENSORS:
        blocks = limits.windows(pickled, 0, min(pickled.size, MAX_HEADER_BYTES), 7)
        if sum(len(_STORAGE_REFERENCE.findall(block)) for block in blocks) > MAX_TENSORS:
            raise limits.too_many_tensors()


def _read(stream: Stream, offset: int, budget: unpickle.Budget | None = None) -> _PickleContents:
    storages: dict[str, Storage] = {}
    pickle = unpickle.load(stream, offset, functools.partial(fold, storages), budget)
    return _contents(pickle, storages)


def _contents(pickle: unpickle.Pickle, storages: dict[str, Storage]) -> _PickleContents:
    partial = any(name.endswith(_SHARDED_CLASSES) for name in pickle.globals)
    tensors = name_tensors(pickle.value, pickle.operations, partial=partial)
    owners = {named.leaf.storage.key: named for named in reversed(tensors) if type(named.leaf) is TensorView}
    return _PickleContents(tensors, storages, owners, pickle.value, pickle.end)


def _spans(saved: _PickleContents, places: Mapping[str, zip_reader.ZipEntry]) -> Iterator[Span]:
    return (saved.span(key, at.offset) for key, at in places.items() if at.size and at.method == zip_reader.STORED)


def _of_archive(span: Span, index: int) -> Span:
    return replace(span, key=f"{index}:{span.key}") if index else span


def _read_legacy(stream: Stream) -> tuple[_PickleContents, dict[str, zip_reader.ZipEntry], int]:
    """Five pickles, the last a list of keys, and then each key's storage after its 8-byte size."""
    offset, budget = 0, unpickle.Budget()
    for _ in range(3):
        offset = unpickle.load(stream, offset, lambda _: False, budget).end
    saved = _read(stream, offset, budget)
    listed = unpickle.load(stream, saved.end, lambda _: False)
    keys, offset = listed.value, listed.end
    if type(keys) is not list or not all(type(key) is str for key in keys) or sorted(keys) != sorted(saved.storages):
        raise FormatError("its list of storages does not match its tensors")
    places = {}
    for key in keys:
        length = saved.storages[key].length
        places[key] = zip_reader.ZipEntry(key, offset + 8, length, length, zip_reader.STORED)
        offset += 8 + length
    return saved, places, offset


def _inspect_legacy(source: Source) -> Layout:
    saved, places, end = _read_legacy(source)
    if end > source.size:
        raise Truncated(f"is cut short: it has {source.size:,} of {end:,} bytes")
    return _layout(source, saved, places, zip_reader.ZipEntry("", 0, end, end, zip_reader.STORED), big_endian=False)


def _inspect_tar(source: Source) -> Layout:
    pickle, storages, places, pickle_place = tar_file.read(source)
    return _layout(source, _contents(pickle, storages), places, pickle_place, big_endian=False)


def _inspect_zip(source: Source, start: int, end: int, budget: unpickle.Budget) -> Layout:
    entries = zip_reader.members(Slice(source, start, end - start), tensor_mark=b"/data/")
    if start:
        entries = [replace(entry, offset=start + entry.offset) for entry in entries]
    others = {name: entry for entry in entries if not (name := entry.name.partition("/")[2]).startswith("data/")}
    if "data.pkl" not in others:
        raise FormatError("is a torch archive without a data.pkl, as torch.package and torch.export write")
    try:
        _check_tensor_count(pickled := zip_reader.open_member(source, others["data.pkl"]))
        saved = _read(pickled, 0, budget)
    except Truncated:
        raise FormatError("has a damaged pickle") from None
    places = {}
    for entry in entries:
        folder, _, key = entry.name.partition("/")[2].partition("/")
        if folder == "data" and (wanted := saved.storages.get(key)):
            places[wanted.key] = entry
    for key, wanted in saved.storages.items():
        if key not in places or places[key].size != wanted.length:
            raise FormatError(f"the storage {key[:40]!r} is missing or has the wrong size")
    byteorder = zip_reader.open_member(source, others["byteorder"]).read(0, 8) if "byteorder" in others else b"little"
    if byteorder not in (b"little", b"big"):
        raise FormatError("has an unknown byte order")
    layout = _layout(source, saved, places, others["data.pkl"], big_endian=byteorder == b"big")
    if any(name.startswith("constants/") for name in others):
        problems = layout.problem, "the constants in its TorchScript code are left out"
        return replace(layout, problem="; ".join(filter(None, problems)))
    return layout


def _outline_zip(stream: Stream, offset: int, index: int) -> Generator[Span, None, int]:
    """Gives the offset of the next archive, or 0. A header has no size, so the pickle must tell each member's."""
    name, offset = zip_reader.local_header(stream, offset)
    if not _PICKLE_NAME.fullmatch(name):
        return 0
    saved = _read(stream, offset)
    offset, pending = saved.end, set(saved.storages)
    is_item = name == "archive/data.pkl" and (index > 0 or not any(named.name for named in saved.tensors))
    while pending or is_item:
        offset = zip_reader.next_header(stream, offset)
        if stream.read(offset, 4) == zip_reader.CENTRAL_MAGIC:
            offset = zip_reader.directory_end(stream, offset)
            return offset if stream.read(offset, 4) == zip_reader.LOCAL_MAGIC else 0
        name, offset = zip_reader.local_header(stream, offset)
        folder, _, key = name.partition("/")[2].partition("/")
        if folder == "data" and key in pending:
            pending.remove(key)
            if (span := saved.span(key, offset)).length:
                yield _of_archive(span, index)
            offset += span.length
        elif folder != "data" and (after := _RECORD_START.search(stream.read(offset, 128))):  # a word or a number
            offset += after.start()
        else:
            break
    return 0


def _layout(
    source: Source,
    saved: _PickleContents,
    places: Mapping[str, zip_reader.ZipEntry],
    pickle: zip_reader.ZipEntry,
    *,
    big_endian: bool,
) -> Layout:
    def place(group: str, name: str, leaf: TensorView | Embedded) -> Tensor:
        if isinstance(leaf, Embedded):
            part = embedded_part(leaf, pickle)
        elif leaf.storage.length != places[leaf.storage.key].size:
            raise FormatError("gives one storage two sizes")
        else:
            part = view_part(leaf, places[leaf.storage.key], big_endian)
        return Tensor(group, name, leaf.dtype, leaf.shape, (part,))

    def read_scalar(leaf: TensorView | Tensor) -> Any:
        tensor = leaf if isinstance(leaf, Tensor) else place("", "", leaf)
        return to_numpy(bind(tensor, lambda _: source)).item()

    tensors = tuple(
        place(group, name, leaf) for group, name, leaf in saved.tensors if isinstance(leaf, TensorView | Embedded)
    )
    omitted = [(name, leaf.reason) for _, name, leaf in saved.tensors if isinstance(leaf, Omitted)]
    scalar = metadata.small_scalar(saved.root)
    detail = None if scalar is None else {"0": scalar}
    values = describe(saved.root, read_scalar)
    return Layout(FORMAT, tensors, tuple(_spans(saved, places)), values, detail, metadata.left_out(omitted))


ADAPTER = Adapter(FORMAT, claims, inspect, outline, decoders=DECODERS, renderers={".pt": writer.render})
