"""The entries of a DenseHashTable, which TensorFlow saves as all of its buckets, used or not."""

from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from ckptfs.adapters.arrays import bind, nbytes, to_numpy
from ckptfs.adapters.layout import Part, Source, Tensor
from ckptfs.adapters.sources import Computed, read_exactly
from ckptfs.adapters.tensorflow.bucket_probing import live_buckets
from ckptfs.adapters.tensorflow.strings import LENGTHS, STRINGS

OCCUPIED = "tensorflow.occupied"
BUCKETS = "bucket_"  # before "keys" and "values", where a table is shown as it was saved
_MOST_KEY_BYTES = 32 << 20
_BLOCK_BYTES = 1 << 20


def without_sentinels(keys: Tensor, values: Tensor, open_file: Callable[[str], Source]) -> tuple[Tensor, Tensor] | None:
    """The table's entries, or None if it is too large, was saved in slices or cannot be searched. Reads the keys."""
    if not 0 < nbytes(keys) <= _MOST_KEY_BYTES or not nbytes(values) or len(keys.parts) + len(values.parts) != 2:
        return None
    found, lengths = to_numpy(bind(keys, open_file)), string_lengths(keys)
    ends_in_zeros = lengths and (to_numpy(bind(lengths, open_file)) != np.char.str_len(found)).any()
    if ends_in_zeros or (occupied := live_buckets(found)) is None:
        return None
    count, mask = int(occupied.sum()), np.packbits(occupied).tobytes()

    def entries(buckets: Tensor, row: tuple[int, ...]) -> Tensor:
        (stored,) = buckets.parts
        part = Part(stored.offset, stored.length, stored.file, encoding=OCCUPIED, detail=(buckets, mask))
        return replace(buckets, shape=(count, *row), parts=(part,))

    return entries(keys, () if keys.shape[1:] == (1,) else keys.shape[1:]), entries(values, values.shape[1:])


def string_lengths(tensor: Tensor) -> Tensor | None:
    """The length of each string, for a tensor that shows TensorFlow's at one width."""

    def of(part: Part) -> Part | None:
        if part.encoding == OCCUPIED and (buckets := string_lengths(part.detail[0])):
            return replace(part, detail=(buckets, part.detail[1]))
        return replace(part, encoding=LENGTHS) if part.encoding == STRINGS else None

    parts = tuple(filter(None, map(of, tensor.parts)))
    return replace(tensor, dtype="int64", parts=parts) if parts else None


def decode_occupied(file: Source, tensor: Tensor, part: Part) -> Source:
    """`part.detail` is the tensor of all buckets, and a bit for each."""
    buckets, mask = part.detail
    stored, row = bind(buckets, lambda _: file).open(), nbytes(tensor) // tensor.shape[0]
    occupied = np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8)))
    batch = max(1, _BLOCK_BYTES // row)

    def compute(offset: int, length: int) -> bytes:
        wanted = occupied[offset // row : (offset + length) // row]
        pieces = []
        for near in np.split(wanted, np.flatnonzero(np.diff(wanted // batch)) + 1):
            first, last = int(near[0]), int(near[-1])
            rows = np.frombuffer(read_exactly(stored, first * row, (last + 1 - first) * row), f"V{row}")
            pieces.append(rows[near - first].tobytes())
        return b"".join(pieces)

    return Computed(nbytes(tensor), batch * row, compute)
