"""NumPy's .npz: a zip of .npy files, stored or compressed."""

from collections.abc import Sequence

from msgspec.structs import replace

from ckptfs.adapters import metadata
from ckptfs.adapters.arrays import by_kind, nbytes, require_distinct_names
from ckptfs.adapters.containers import zip_reader, zip_writer
from ckptfs.adapters.dtypes import number_width
from ckptfs.adapters.layout import Adapter, Array, Layout, Source, Span, Tensor
from ckptfs.adapters.numpy import npy
from ckptfs.errors import FormatError

FORMAT = "npz"


def claims(source: Source) -> bool:
    name = zip_reader.first_name(source)
    # A zip that ends before its first name is cut short, whatever it was to be.
    return name is not None and (not name or name.endswith(".npy")) and not zip_reader.is_torch_archive(source)


def inspect(source: Source) -> Layout:
    tensors: dict[str, Tensor] = {}  # as for np.load, the last of a name wins
    spans = []
    omitted = []
    for entry in zip_reader.members(source):
        try:
            tensor = _tensor(source, entry)
        except FormatError as error:
            omitted.append((entry.name, str(error)))
            continue
        tensors[tensor.name] = tensor
        if (part := tensor.parts[0]).length:
            spans.append(
                Span(part.offset, part.length, 1 if part.encoding else number_width(tensor.dtype), tensor.name)
            )
    return Layout(FORMAT, tuple(tensors.values()), tuple(spans), problem=metadata.left_out(omitted))


def render(arrays: Sequence[Array]) -> Source:
    require_distinct_names(arrays)
    endings = {array.name for array in arrays if array.name.endswith(".npy")}
    if (
        endings
        and (clash := next((array.name for array in arrays if f"{array.name}.npy" in endings), None)) is not None
    ):
        raise FormatError(f"np.load cannot tell {clash!r} from {clash + '.npy'!r}")
    sizes = by_kind(arrays, lambda array: len(npy.header(array)) + nbytes(array))
    return zip_writer.write(sizes, lambda at: f"{arrays[at].name}.npy", lambda at: npy.render([arrays[at]]))


def _tensor(source: Source, entry: zip_reader.ZipEntry) -> Tensor:
    if not entry.name.endswith(".npy"):
        raise FormatError("it is not an array")
    tensor = npy.read_header(zip_reader.open_member(source, entry))
    (inner,) = tensor.parts
    if inner.offset + inner.length > entry.size:
        raise FormatError("it is shorter than its header says")
    part = zip_reader.member_part(entry, inner.offset, inner.length)
    part = replace(part, strides=inner.strides, big_endian=inner.big_endian)
    return replace(tensor, name=entry.name.removesuffix(".npy"), parts=(part,))


ADAPTER = Adapter(FORMAT, claims, inspect, decoders={"zip": zip_reader.decode}, renderers={".npz": render})
