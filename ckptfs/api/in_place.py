"""Loading into memory that may go by several names: tied weights, or a state dict that is kept beside its model."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from blake3 import blake3

from ckptfs.adapters.sources import blocks
from ckptfs.api import tensors
from ckptfs.api.fetching import Stored
from ckptfs.api.loading import Loading
from ckptfs.errors import UsageError


@dataclass(frozen=True)
class InPlace(Loading):
    # Each tensor is held, so that no other can take its address.
    _filled: dict[Hashable, tuple[str, Stored, Any]] = field(default_factory=dict)

    def fill(self, tensor: Any, saved: Any, path: str) -> None:
        """Plans to load a writable tensor. All of its names must have one value, or the last would win."""
        stored = tensors.check_fit(tensor, saved, path)
        claim = path, stored, tensor
        first = self._filled.setdefault(tensors.identity(tensor), claim)
        if first is claim:
            tensors.fill(tensor, stored, self.fetch)
        elif not _is_same(first[1], stored):
            raise UsageError(f"{first[0]!r} and {path!r} are one tensor here, and differ in the checkpoint: copy one")


def _is_same(one: Stored, other: Stored) -> bool:
    is_one_place = one is other or (bool(one.extents) and one.extents == other.extents)
    return one.dtype == other.dtype and (is_one_place or _digest(one) == _digest(other))


def _digest(stored: Stored) -> bytes:
    digest = blake3()
    for block in blocks(stored.array.open()):
        digest.update(block)
    return digest.digest()
