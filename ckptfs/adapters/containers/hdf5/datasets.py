"""Where the elements of one HDF5 dataset lie."""

import math
from collections.abc import Iterator, Sequence

from ckptfs.adapters.containers.hdf5 import datatypes
from ckptfs.adapters.containers.hdf5 import filters as filters
from ckptfs.adapters.containers.hdf5 import indexes as indexes
from ckptfs.adapters.containers.hdf5.objects import MessageType, ObjectHeader, dataspace
from ckptfs.adapters.containers.hdf5.superblock import Cursor, Hdf5File, Unsupported, damaged
from ckptfs.adapters.dtypes import itemsize
from ckptfs.adapters.layout import Part, Tensor
from ckptfs.adapters.shapes import c_strides, checked_shape

_COMPACT, _CONTIGUOUS, _CHUNKED, _VIRTUAL = range(4)
_OLD_TREE, _SINGLE, _IMPLICIT, _FIXED_ARRAY, _EXTENSIBLE_ARRAY, _NEW_TREE = range(6)
_UNFILTERED_EDGES, _FILTERED_SINGLE = 1, 2
_NEVER_FILL = 1
_FILTER_NAMES = {4: "szip", 5: "nbit", 6: "scaleoffset", 32004: "lz4", 32015: "zstd", 32026: "blosc2"}
_MAX_CHUNKS = 500_000  # in a file: each takes about 400 bytes of memory

_Shape = tuple[int, ...]
_Chunk = tuple[_Shape, int | None, int, int]  # its place in the grid, address, stored size, and mask of skipped filters


def read_dataset(path: str, header: ObjectHeader) -> Tensor:
    if MessageType.EXTERNAL_STORAGE in header.messages:
        raise Unsupported("is in external storage, which is not followed")
    dtype, big_endian = datatypes.decode(header.require(MessageType.DATATYPE))
    width = 2 if dtype == datatypes.OPAQUE16 else itemsize(dtype)
    shape, limits = dataspace(header.require(MessageType.DATASPACE))
    size = math.prod(shape) * width
    layout = header.require(MessageType.LAYOUT)
    version, kind = layout.take(2)
    if not 3 <= version <= 5:
        raise Unsupported(f"has the storage layout version {version}")
    if kind == _VIRTUAL:
        raise Unsupported("is a virtual dataset, which is not followed")
    parts: list[Part] = []
    if not size:
        pass
    elif kind == _CHUNKED:
        parts = _chunked(header, layout, version, shape, limits, width, big_endian)
    elif kind == _COMPACT:
        parts = [Part(layout.part(layout.number(2)).part(size).origin, size, big_endian=big_endian)]
    elif kind != _CONTIGUOUS:
        raise damaged("storage layout")
    elif (address := layout.address()) is not None:
        if layout.length() != size:
            raise damaged("dataset size")
        parts = [Part(header.file.check(address, size), size, big_endian=big_endian)]
    elif fill := _fill_value(header, width):
        parts = [_filled(size, fill, big_endian)]
    return Tensor("", path, dtype, shape, tuple(parts))


def _filled(size: int, fill: str, big_endian: bool) -> Part:
    return Part(0, 0, big_endian=big_endian, encoding=filters.FILLED, detail=(size, fill))


def _fill_value(header: ObjectHeader, width: int) -> str:
    """What unwritten elements read as, in hexadecimal; empty for zero."""
    body = header.get(MessageType.FILL)
    if body is None:
        body = header.get(MessageType.OLD_FILL)
    else:
        version, flags = body.take(2)
        when, defined = body.take(2) if version < 3 else (flags >> 2 & 3, flags & 32)
        if when == _NEVER_FILL or not defined:
            return ""
    value = body.take(body.number(4)) if body else b""
    if len(value) not in (0, width):
        raise damaged("fill value")
    return value.hex() if any(value) else ""


def _pipeline(header: ObjectHeader, width: int) -> tuple[int, ...]:
    body = header.get(MessageType.FILTERS)
    if body is None:
        return ()
    version, count = body.take(2)
    body.skip(6 if version == 1 else 0)
    numbers = []
    for _ in range(count):
        number = body.number(2)
        name_size = body.number(2 if version == 1 or number >= 256 else 0)
        values = body.skip(2).number(2)
        settings = body.skip(name_size).part(4 * (values + (values % 2 if version == 1 else 0)))
        if number not in filters.FILTERS:
            raise Unsupported(f"needs the HDF5 filter {_FILTER_NAMES.get(number, number)}")
        if count > 32 or (number == filters.SHUFFLE and settings.number(4) != width):
            raise damaged("filter")
        numbers.append(number)
    return tuple(numbers)


def _chunked(
    header: ObjectHeader, layout: Cursor, version: int, shape: _Shape, limits: _Shape, width: int, big_endian: bool
) -> list[Part]:
    file, pipeline, fill = header.file, _pipeline(header, width), _fill_value(header, width)
    if version == 3:
        flags, rank, address = 0, layout.number(), layout.address()
        sizes, index = [layout.number(4) for _ in range(rank)], _OLD_TREE
    else:
        flags, rank, field = layout.take(3)
        sizes, index = [layout.number(field) for _ in range(rank)], layout.number()
        address = Cursor(file.superblock, _index_address(layout, index, flags)).address()
    chunk = checked_shape(sizes[:-1])
    if not shape or len(chunk) != len(shape) or 0 in chunk or sizes[-1] != width:
        raise damaged("chunk shape")
    size, strides = math.prod(chunk) * width, c_strides(chunk)
    most = filters.MAX_LZO_CHUNK_BYTES if filters.LZO in pipeline else filters.MAX_CHUNK_BYTES
    if pipeline and size > most:
        raise Unsupported(f"has filtered chunks of more than {most >> 20} MiB")

    parts: dict[_Shape, Part] = {}
    details = {0: (size, width, pipeline)}
    grid = _grid(shape, chunk)
    stored = _chunks(file, layout, index, flags, address, chunk, limits, size) if address is not None else ()
    for place, offset, length, skipped in stored:
        file.count_structures()
        if offset is None or any(at >= end for at, end in zip(place, grid, strict=True)):
            continue
        file.count_chunk()
        if file.chunks > _MAX_CHUNKS:
            raise Unsupported(f"takes the file past {_MAX_CHUNKS:,} chunks")
        start = tuple(at * step for at, step in zip(place, chunk, strict=True))
        clipped = tuple(min(step, end - at) for at, step, end in zip(start, chunk, shape, strict=True))
        inside = chunk if clipped == chunk else clipped
        if flags & _UNFILTERED_EDGES and inside != chunk:
            skipped = -1
        if skipped not in details:
            details[skipped] = size, width, tuple(step for bit, step in enumerate(pipeline) if not skipped >> bit & 1)
        encoding, detail = (filters.FILTERED, details[skipped]) if details[skipped][2] else ("", None)
        if start in parts or (length > filters.encoded_limit(size) if encoding else length != size):
            raise damaged("chunk")
        steps = None if inside[1:] == chunk[1:] else strides
        parts[start] = Part(file.check(offset, length), length, "", start, inside, steps, big_endian, encoding, detail)
    has_gaps = fill and len(parts) < math.prod(grid)
    background = [_filled(math.prod(shape) * width, fill, big_endian)] if has_gaps else []
    return background + [parts[start] for start in sorted(parts)]


def _index_address(layout: Cursor, index: int, flags: int) -> bytes:
    """The address that ends a layout message, after the index's own settings."""
    single = layout.superblock.length_size + 4 if flags & _FILTERED_SINGLE else 0
    settings = {_SINGLE: single, _IMPLICIT: 0, _FIXED_ARRAY: 1, _EXTENSIBLE_ARRAY: 5, _NEW_TREE: 6}
    if index not in settings:
        raise damaged("chunk index")
    return layout.data[layout.position + settings[index] :]


def _chunks(
    file: Hdf5File, layout: Cursor, index: int, flags: int, address: int, chunk: _Shape, limits: _Shape, size: int
) -> Iterator[_Chunk]:
    def location(entry: Cursor, after: int = 0) -> tuple[int | None, int, int]:
        offset = entry.address()
        return (
            (offset, entry.number(entry.left - after - 4), entry.number(4)) if entry.left > after else (offset, size, 0)
        )

    rank, grid = len(chunk), _grid(limits, chunk)
    if index == _OLD_TREE:
        for entry in indexes.old_tree(file, address, 16 + 8 * rank):
            length, skipped = entry.number(4), entry.number(4)
            place = tuple(entry.number(8) // step for step in chunk)
            yield place, entry.skip(8).address(), length, skipped
    elif index == _SINGLE:
        length, skipped = (layout.length(), layout.number(4)) if flags & _FILTERED_SINGLE else (size, 0)
        yield (0,) * rank, address, length, skipped
    elif index == _NEW_TREE:
        for record in indexes.new_tree(file, address):
            found = location(record, 8 * rank)
            yield tuple(record.number(8) for _ in chunk), *found
    elif 0 in grid:
        raise damaged("chunk index")
    elif index == _IMPLICIT:
        file.check(address, math.prod(grid) * size)
        for number in range(math.prod(grid)):
            file.spend(16)
            yield _place(number, grid, 0), address + number * size, size, 0
    else:
        array = indexes.fixed_array if index == _FIXED_ARRAY else indexes.extensible_array
        slowest = 0 if index == _FIXED_ARRAY else limits.index(max(limits))  # the one axis without a limit
        for number, entry in array(file, address):
            yield _place(number, grid, slowest), *location(entry)


def _grid(shape: _Shape, chunk: _Shape) -> _Shape:
    return tuple(-(-size // step) for size, step in zip(shape, chunk, strict=True))


def _place(number: int, grid: Sequence[int], slowest: int) -> _Shape:
    place = [0] * len(grid)
    for axis in reversed(range(len(grid))):
        if axis != slowest:
            number, place[axis] = divmod(number, grid[axis])
    place[slowest] = number
    return tuple(place)
