"""A Keras file with new weights. It is the template with other bytes in its datasets, so all else in it survives."""

from collections.abc import Mapping, Sequence

from ckptfs.adapters.arrays import nbytes
from ckptfs.adapters.containers import zip_reader, zip_writer
from ckptfs.adapters.layout import Array, Source, Tensor
from ckptfs.adapters.sources import Concat, Segment, Slice
from ckptfs.errors import FormatError


def refill(template: Source, tensors: Mapping[str, Tensor], arrays: Sequence[Array]) -> Source:
    """`template`, in which `tensors` lie, with the values of the `arrays` of the same names."""
    places = sorted(((_offset(tensors[array.name]), array) for array in arrays if nbytes(array)), key=lambda it: it[0])
    segments: list[Segment] = []
    position = 0
    for offset, array in places:
        if offset < position:
            raise FormatError(f"the template keeps {array.name!r} in the same bytes as another tensor")
        segments += _kept(template, position, offset), (nbytes(array), array.open)
        position = offset + nbytes(array)
    patched = Concat([*segments, _kept(template, position, template.size)])
    if zip_reader.first_name(template) is None:
        return patched
    entries = zip_reader.members(template)  # zipped again, for the checksums
    sizes = [entry.size for entry in entries]
    return zip_writer.write(sizes, lambda at: entries[at].name, lambda at: zip_reader.open_member(patched, entries[at]))


def _kept(template: Source, start: int, stop: int) -> Segment:
    return stop - start, lambda: Slice(template, start, stop - start)


def _offset(tensor: Tensor) -> int:
    match tensor.parts:
        case [part] if part.length == nbytes(tensor) and not (part.encoding or part.big_endian or part.strides):
            return part.offset
    raise FormatError(f"the template has {tensor.name!r} compressed or in chunks; use the file as Keras saved it")
