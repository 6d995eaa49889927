"""All the arrays of an HDF5 file, and the text attributes that name them."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ckptfs.adapters.containers.hdf5.datasets import read_dataset
from ckptfs.adapters.containers.hdf5.datatypes import OPAQUE16, is_bit_field
from ckptfs.adapters.containers.hdf5.filters import FILTERED
from ckptfs.adapters.containers.hdf5.objects import Attributes, MessageType, attribute_reader, walk
from ckptfs.adapters.containers.hdf5.superblock import Hdf5File, Unsupported
from ckptfs.adapters.dtypes import number_width
from ckptfs.adapters.layout import Source, Span, Tensor
from ckptfs.adapters.versions import NOT_CLOSED
from ckptfs.errors import FormatError, Truncated

_ATTRIBUTES = re.compile(r"name|dtype|keras_version|model_config|PYTABLES_FORMAT_VERSION|(layer|weight)_names[0-9]*")
_NAMED_PROBLEMS = 3
_SMALLEST_CHUNK_SPAN = 64 << 10  # smaller chunks cost more to list than they could save


@dataclass(frozen=True)
class Hdf5Contents:
    tensors: Sequence[Tensor]  # named by path
    groups: Mapping[str, Attributes]  # by path; the root's is empty
    problem: str = ""
    unfinished: bool = False  # these tensors can be read, but the writer was adding to them


def read_contents(source: Source) -> Hdf5Contents:
    """The mark of an open file decides nothing alone: some finished files have it, and libhdf5 reads them.

    A writer that was stopped leaves metadata that cannot be read, or none, or data past the end that it states.
    """
    file = Hdf5File(source)
    if not file.superblock.marked_open:
        return _read(file)
    try:
        contents = _read(file)
    except FormatError:
        raise Truncated(NOT_CLOSED) from None
    if not (contents.tensors or contents.problem):
        raise Truncated(NOT_CLOSED)
    if source.size > file.superblock.end:
        return Hdf5Contents(contents.tensors, contents.groups, NOT_CLOSED, unfinished=True)
    return contents


def _read(file: Hdf5File) -> Hdf5Contents:
    attributes = attribute_reader(file, _ATTRIBUTES.fullmatch)
    tensors: list[Tensor] = []
    groups: dict[str, Attributes] = {}
    left_out: list[str] = []
    for path, header in walk(file):
        try:
            if header is None:
                raise Unsupported("is an external link, which is not followed")
            if MessageType.LAYOUT not in header.messages:
                groups[path] = attributes(header)
                continue
            tensor = read_dataset(path, header)
            if tensor.dtype == OPAQUE16:
                # Keras marks its bfloat16 arrays, except in the legacy format, where nothing else is opaque.
                if attributes(header).get("dtype") != ["bfloat16"] and "keras_version" not in groups.get("", ()):
                    raise Unsupported("does not hold plain numbers")
                tensor = replace(tensor, dtype="bfloat16")
            by_pytables = "PYTABLES_FORMAT_VERSION" in groups.get("", ())
            if by_pytables and tensor.dtype == "uint8" and is_bit_field(header.require(MessageType.DATATYPE)):
                tensor = replace(tensor, dtype="bool")  # its older versions give a bool all eight bits
            tensors.append(tensor)
        except Unsupported as reason:
            left_out.append(f"{path[:200]!r} {reason}")
    if len(left_out) > _NAMED_PROBLEMS:
        left_out[_NAMED_PROBLEMS:] = [f"and {len(left_out) - _NAMED_PROBLEMS:,} more"]
    return Hdf5Contents(tensors, groups, f"left out: {'; '.join(left_out)}" if left_out else "")


def spans(tensors: Iterable[Tensor]) -> tuple[Span, ...]:
    """The runs of array data, keyed by path: the names that Keras makes up differ from one process to the next."""
    kept: list[Span] = []
    for span in sorted((span for tensor in tensors for span in _runs(tensor)), key=lambda span: span.offset):
        if not kept or span.offset >= kept[-1].offset + kept[-1].length:  # linked datasets share their bytes
            kept.append(span)
    return tuple(kept)


def _runs(tensor: Tensor) -> Iterator[Span]:
    """One span for each stretch of a tensor's parts that lie end to end."""
    runs: list[Span] = []
    for part in tensor.parts:
        if part.encoding not in ("", FILTERED):
            continue
        if runs and runs[-1].offset + runs[-1].length == part.offset:
            runs[-1] = replace(runs[-1], length=runs[-1].length + part.length)
        else:
            key = f"{tensor.name}@{part.start}" if runs else tensor.name
            runs.append(Span(part.offset, part.length, 1 if part.encoding else number_width(tensor.dtype), key))
    return (run for run in runs if len(runs) == 1 or run.length >= _SMALLEST_CHUNK_SPAN)
