"""Which buckets of a DenseHashTable a look-up would reach.

A checkpoint does not name the keys that mark a bucket as empty or deleted, and they cannot be told by repeating: an
update of a key that lies behind a deleted bucket leaves it in the table twice. But only real keys lie where their
hashes lead.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_BATCH = 1 << 18
_PROBES_A_BUCKET, _SPARE_PROBES, _COST_OF_A_ROUND = 50, 10_000_000, 1000
_SEED, _MULTIPLIER, _SHIFT, _GOLDEN = map(np.uint64, (0xDECAFCAFFE, 0xC6A4A7935BD1E995, 47, 0x9E3779B97F4A7800))


def live_buckets(keys: NDArray[Any]) -> NDArray[np.bool_] | None:
    """`keys` has a row for each bucket. None if it is not laid out as TensorFlow does, or takes too long to search."""
    if len(keys) & (len(keys) - 1) or keys.dtype.kind not in "iS":
        return None
    rows = keys.reshape(len(keys), -1).view(f"V{keys[0].nbytes}").ravel()
    distinct, counts = np.unique(rows, return_counts=True)
    for empty in np.argsort(-counts)[:2]:  # the two sentinels are a fifth of the table or more
        live = _reached(rows, distinct, counts, distinct[empty], keys.dtype)
        if live is not None and live.sum() >= len(distinct) - 2:
            return live
    return None


def _reached(
    rows: NDArray[Any], distinct: NDArray[Any], counts: NDArray[Any], empty: Any, dtype: np.dtype[Any]
) -> NDArray[np.bool_] | None:
    """The first bucket of each key that has all its copies before the first `empty` bucket on its way."""
    live, budget = np.zeros(len(rows), bool), _PROBES_A_BUCKET * len(rows) + _SPARE_PROBES
    for start in range(0, len(distinct), _BATCH):
        sought, unseen = distinct[start : start + _BATCH], counts[start : start + _BATCH].copy()
        at = _hashes(sought.view(dtype).reshape(len(sought), -1)).astype(np.int64)
        first, step = np.full(len(sought), -1), 0
        while len(sought):
            at = (at + step) % len(rows)
            here, step, budget = rows[at], step + 1, budget - len(sought) - _COST_OF_A_ROUND
            if budget < 0:
                return None
            is_hit, is_end = here == sought, here == empty
            first, unseen = np.where(is_hit & (first < 0), at, first), unseen - is_hit
            live[first[(unseen == 0) & ~is_end]] = True
            going = (unseen > 0) & ~is_end
            sought, unseen, at, first = sought[going], unseen[going], at[going], first[going]
    return live


def _hashes(keys: NDArray[Any]) -> NDArray[np.uint64]:
    columns = [_murmur(column) if keys.dtype.kind == "S" else column.astype(np.uint64) for column in keys.T]
    if len(columns) == 1:
        return columns[0]
    mixed = np.zeros(len(keys), np.uint64)
    for column in columns:
        mixed ^= column + _GOLDEN + (mixed << np.uint64(10)) + (mixed >> np.uint64(4))
    return mixed


def _murmur(texts: NDArray[Any]) -> NDArray[np.uint64]:
    """Austin Appleby's MurmurHash64A."""
    lengths = np.char.str_len(texts)
    words = texts.astype(f"S{-(-texts.itemsize // 8) * 8}").view("<u8").reshape(len(texts), -1)
    state: NDArray[np.uint64] = _SEED ^ lengths.astype(np.uint64) * _MULTIPLIER
    for number, word in enumerate(words.T):
        scrambled = np.where(lengths >= 8 * number + 8, _folded(word * _MULTIPLIER) * _MULTIPLIER, word)
        state = np.where(lengths > 8 * number, (state ^ scrambled) * _MULTIPLIER, state)
    return _folded(_folded(state) * _MULTIPLIER)


def _folded(numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
    return numbers ^ numbers >> _SHIFT
