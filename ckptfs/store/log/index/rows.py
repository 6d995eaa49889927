"""The index's rows, one for each stored copy of a chunk. They are sorted by key: the first 8 bytes of the digest."""

import struct
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

ROW = struct.Struct("<32sIII32s")  # digest, pack number, offset, length, base
FIELDS = np.dtype(
    [
        *(("key", ">u8"), ("rest", ">u8", 3)),
        *(("pack", "<u4"), ("offset", "<u4"), ("length", "<u4")),
        *(("base_key", ">u8"), ("base_rest", ">u8", 3)),
    ]
)

_OPAQUE = np.dtype(f"V{ROW.size}")  # NumPy copies these whole, and FIELDS one field at a time

Rows = NDArray[np.void]
Keys = NDArray[np.uint64]


def parse(data: bytes) -> Rows:
    return np.frombuffer(data, FIELDS)


def dump(rows: Rows) -> bytes:
    return rows.view(_OPAQUE).tobytes()


def key_of(digest: bytes) -> int:
    return int.from_bytes(digest[:8], "big")


def keys_of(rows: Rows) -> Keys:
    return rows["key"].astype(np.uint64)


def take(rows: Rows, which: NDArray[Any]) -> Rows:
    """Copy the rows that a mask or an array of positions picks."""
    picked: Rows = rows.view(_OPAQUE)[which]
    return picked.view(FIELDS)


def joined(parts: Iterable[Rows]) -> Rows:
    return np.concatenate([np.empty(0, _OPAQUE), *(part.view(_OPAQUE) for part in parts)]).view(FIELDS)


def merged(parts: Iterable[Rows]) -> Rows:
    """Join rows, and sort them by key."""
    rows = joined(parts)
    return take(rows, keys_of(rows).argsort(kind="stable"))


def inserted(rows: Rows, keys: Keys, new: Rows) -> Rows:
    """Add `new` to sorted rows that have these keys, with one copy of them."""
    new = merged([new])
    return np.insert(rows.view(_OPAQUE), keys.searchsorted(keys_of(new)), new.view(_OPAQUE)).view(FIELDS)


def are_deltas(rows: Rows) -> NDArray[np.bool_]:
    rest = rows["base_rest"]
    return np.asarray(rows["base_key"] | rest[:, 0] | rest[:, 1] | rest[:, 2], bool)


class Renumbering:
    """Gives rows other pack numbers, and leaves out those whose pack has none."""

    def __init__(self, numbers: dict[int, int]) -> None:
        old = np.fromiter(numbers, np.uint32, len(numbers))
        order = old.argsort()
        self._old, self._new = old[order], np.fromiter(numbers.values(), np.uint32, len(numbers))[order]

    def __call__(self, rows: Rows) -> Rows:
        if not len(self._old):
            return rows[:0]
        packs = rows["pack"].copy()
        places = self._old.searchsorted(packs).clip(max=len(self._old) - 1)
        is_kept = self._old[places] == packs
        kept = take(rows, is_kept)
        kept["pack"] = self._new[places[is_kept]]
        return kept
