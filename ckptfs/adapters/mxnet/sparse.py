"""MXNet's `row_sparse` and `csr` arrays as dense ones, a block at a time."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptfs.adapters.arrays import nbytes
from ckptfs.adapters.dtypes import itemsize
from ckptfs.adapters.layout import Part, Source, Tensor
from ckptfs.adapters.sources import Computed, read_exactly
from ckptfs.errors import FormatError

DENSE_BLOCK_BYTES = 1 << 20
INDEX_BYTES = 8


def decode_row_sparse(file: Source, tensor: Tensor, part: Part) -> Source:
    """`part` holds the stored rows, then their row numbers."""
    row = nbytes(tensor) // tensor.shape[0]
    count = part.length // (row + INDEX_BYTES)
    batch = max(1, DENSE_BLOCK_BYTES // max(row, INDEX_BYTES))

    def numbers(first: int) -> NDArray[Any]:
        return _indices(file, part.offset + count * row, first, min(count, first + batch), tensor.shape[0])

    # MXNet does not insist on sorted row numbers, so a search by halves could miss some.
    batches = range(0, count, batch)
    bounds = np.array([(found.min(), found.max()) for found in map(numbers, batches)]).reshape(-1, 2)

    def compute(offset: int, length: int) -> bytes:
        low, high = offset // row, (offset + length) // row
        block = np.zeros(high - low, f"V{row}")
        for index in np.flatnonzero((bounds[:, 0] < high) & (bounds[:, 1] >= low)).tolist():
            found = numbers(batches[index])
            hits = np.flatnonzero((found >= low) & (found < high))
            if hits.size:
                first, last = int(hits[0]), int(hits[-1])
                rows = read_exactly(file, part.offset + (batches[index] + first) * row, (last + 1 - first) * row)
                block[found[hits] - low] = np.frombuffer(rows, block.dtype)[hits - first]
        return block.tobytes()

    return Computed(nbytes(tensor), max(1, DENSE_BLOCK_BYTES // row) * row, compute)


def decode_csr(file: Source, tensor: Tensor, part: Part) -> Source:
    """`part` holds the stored values, where each row starts among them, and their column numbers."""
    (rows, columns), item = tensor.shape, itemsize(tensor.dtype)
    count = (part.length - (rows + 1) * INDEX_BYTES) // (item + INDEX_BYTES)
    starts_at = part.offset + count * item
    columns_at = starts_at + (rows + 1) * INDEX_BYTES
    row = columns * item

    def compute(offset: int, length: int) -> bytes:
        starts = _indices(file, starts_at, offset // row, (offset + length) // row + 1, count + 1)
        counts = np.diff(starts)
        if counts.min() < 0 or counts.max() > columns:
            raise FormatError(f"the rows of the sparse array {tensor.name!r} are out of order or overfull")
        first, stop = int(starts[0]), int(starts[-1])
        block = np.zeros((counts.size, columns), f"V{item}")
        where = np.repeat(np.arange(counts.size), counts), _indices(file, columns_at, first, stop, columns)
        block[where] = np.frombuffer(read_exactly(file, part.offset + first * item, (stop - first) * item), block.dtype)
        return block.tobytes()

    return Computed(nbytes(tensor), max(1, DENSE_BLOCK_BYTES // row) * row, compute)


def _indices(file: Source, offset: int, first: int, stop: int, limit: int) -> NDArray[Any]:
    found = np.frombuffer(read_exactly(file, offset + first * INDEX_BYTES, (stop - first) * INDEX_BYTES), "<i8")
    if found.size and not 0 <= found.min() <= found.max() < limit:
        raise FormatError("a sparse array has an index outside its shape")
    return found
