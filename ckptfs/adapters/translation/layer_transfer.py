"""Computes a template's arrays from the source's, one array at a time and only when it is read."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptfs.adapters.arrays import nbytes, to_numpy
from ckptfs.adapters.dtypes import numpy_dtype
from ckptfs.adapters.layout import Array, Source
from ckptfs.adapters.sources import Computed
from ckptfs.adapters.translation.layers import Interpretation
from ckptfs.errors import FormatError

Values = NDArray[Any]

_NEUTRAL = {"weight": 1, "bias": 0}  # what a batch norm without a scale or an offset computes with


@dataclass(frozen=True)
class LayerTransfer:
    """One layer's way from the source to the template."""

    source: Interpretation
    target: Interpretation
    reorders: Mapping[str, Sequence[Callable[[Values], Values]]] = field(default_factory=dict)  # by role

    def common(self, role: str) -> Values:
        """The value of one of the target's parameters, in the common layout."""
        if role not in self.source.slots:
            slot = self.target.slots[role]
            return np.full(slot.shape, _NEUTRAL.get(role, 0), numpy_dtype(slot.array.dtype))
        values = self._read(role)
        partner = role.replace("bias_ih", "bias_hh")
        if partner in self.source.slots and partner not in self.target.slots:
            values = values.astype(np.float64) + self._read(partner).astype(np.float64)
        for reorder in self.reorders.get(role, ()):
            values = reorder(values)
        return values

    def loss(self) -> str:
        """What the source computes with and the target has no place for."""
        for role, neutral in _NEUTRAL.items():
            if role in self.source.slots and role not in self.target.slots and np.any(self._read(role) != neutral):
                return f"has {'a scale' if neutral else 'an offset'} that the template's layer lacks"
        return ""

    def casts(self) -> list[tuple[str, str]]:
        """The changes of dtype."""
        shared = [role for role in self.target.slots if role in self.source.slots]
        pairs = {(self.source.slots[role].array.dtype, self.target.slots[role].array.dtype) for role in shared}
        return sorted((ours, theirs) for ours, theirs in pairs if ours != theirs)

    def _read(self, role: str) -> Values:
        slot = self.source.slots[role]
        return slot.unpack(to_numpy(slot.array))


def filled(template: Sequence[Array], transfers: Sequence[LayerTransfer]) -> list[Array]:
    """`template`, with new values wherever a transfer leads."""
    writers: dict[str, list[tuple[LayerTransfer, str]]] = {}
    for transfer in transfers:
        for role, slot in transfer.target.slots.items():
            writers.setdefault(slot.array.name, []).append((transfer, role))
    # Writers keep a few arrays open, so the arrays share one buffer.
    computed = functools.lru_cache(1)(lambda array: _compute(array, writers[array.name]))

    def open_array(array: Array) -> Source:
        if unchanged := _unchanged(*writers[array.name][0]):
            return unchanged.open()
        return Computed(nbytes(array), 1 << 20, lambda offset, length: computed(array)[offset : offset + length])

    return [
        replace(array, open=functools.partial(open_array, array)) if array.name in writers else array
        for array in template
    ]


def _compute(array: Array, writers: Sequence[tuple[LayerTransfer, str]]) -> bytes:
    transfer, role = writers[0]
    if (slot := transfer.target.slots[role]).pieces == 1:
        return _cast(slot.pack(transfer.common(role)), array).tobytes()
    values = to_numpy(array)
    for transfer, role in writers:
        slot = transfer.target.slots[role]
        np.split(values, slot.pieces, slot.cut)[slot.piece][...] = _cast(slot.pack(transfer.common(role)), array)
    return values.tobytes()


def _unchanged(transfer: LayerTransfer, role: str) -> Array | None:
    """The source's array, if its bytes will do as they are: an embedding table need not fit in memory."""
    origin, slot = transfer.source.slots.get(role), transfer.target.slots[role]
    if origin is None or slot.pieces > 1 or role in transfer.reorders or role.startswith("bias_ih"):
        return None
    return (
        origin.array if replace(origin, array=slot.array) == slot and origin.array.dtype == slot.array.dtype else None
    )


def _cast(values: Values, array: Array) -> Values:
    with np.errstate(over="ignore"):
        cast = values.astype(numpy_dtype(array.dtype), copy=False)
    if cast.itemsize <= values.itemsize and cast is not values and np.any(np.isfinite(values) > np.isfinite(cast)):
        raise FormatError(f"the values for {array.name!r} are too large for its dtype in the template, {array.dtype}")
    return cast
