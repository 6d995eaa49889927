"""Layers in a form common to all frameworks. Its layout is torch's, and a slot says how an array differs from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptfs.adapters.layout import Array

Shape = tuple[int, ...]
Signature = frozenset[tuple[str, Shape]]

PROJECTIONS = ("query", "key", "value")
RECURRENT_KINDS = {1: "rnn", 3: "gru", 4: "lstm"}  # by number of gates


@dataclass(frozen=True)
class Slot:
    """Where one parameter is kept: a piece of `array`, reshaped to `folded`, then transposed by `axes`."""

    array: Array
    folded: Shape
    axes: tuple[int, ...]
    piece: int = 0
    pieces: int = 1
    cut: int = 0  # the axis along which the array is cut into pieces
    swap_gates: bool = False  # Keras orders a GRU's gates update, reset, new; the others reset, update, new

    @property
    def shape(self) -> Shape:
        return tuple(self.folded[axis] for axis in self.axes)

    def unpack(self, stored: NDArray[Any]) -> NDArray[Any]:
        """The parameter in the common layout, from the whole array."""
        piece = np.split(stored, self.pieces, self.cut)[self.piece] if self.pieces > 1 else stored
        return self._gates(piece.reshape(self.folded).transpose(self.axes))

    def pack(self, common: NDArray[Any]) -> NDArray[Any]:
        """The parameter as its piece of the array."""
        shape = [size // self.pieces if axis == self.cut else size for axis, size in enumerate(self.array.shape)]
        return self._gates(common).transpose(np.argsort(self.axes).tolist()).reshape(shape)

    def third(self, index: int) -> "Slot":
        """A third of the outputs of a matrix or bias that holds the query, key and value projections."""
        cut = self.axes[0]
        folded = tuple(size // 3 if axis == cut else size for axis, size in enumerate(self.folded))
        return replace(self, folded=folded, piece=index, pieces=3, cut=cut)

    def _gates(self, values: NDArray[Any]) -> NDArray[Any]:
        if not self.swap_gates:
            return values
        first, second, new = np.split(values, 3)
        return np.concatenate([second, first, new])


def identity_slot(array: Array) -> Slot:
    return Slot(array, array.shape, tuple(range(len(array.shape))))


def transposed_slot(array: Array) -> Slot:
    return Slot(array, array.shape, tuple(reversed(range(len(array.shape)))))


@dataclass(frozen=True)
class Interpretation:
    """One kind of layer that some arrays could be, with the place of each parameter."""

    kind: str
    slots: Mapping[str, Slot]  # by torch's name for the parameter

    @cached_property
    def signature(self) -> Signature:
        """Equal for layers that can take each other's weights."""
        # A batch norm may lack its scale or its offset, and Keras keeps the two biases of an LSTM as their sum.
        roles = ["running_mean"] if "running_mean" in self.slots else self.slots.keys() - {"bias_hh", "bias_hh_reverse"}
        return frozenset((role, self.slots[role].shape) for role in roles)


@dataclass(frozen=True, eq=False)
class CommonLayer:
    name: str
    interpretations: tuple[Interpretation, ...]  # several where the file does not say what the layer is
    path: str  # where it is in the model: numbers in it give its order among layers whose paths are otherwise equal
    label: str = ""  # in Keras, the name that the layer was given or made up for itself
    unsupported: str = ""  # why no other framework can compute what it does
    branch: str = ""  # the numbers in paths give no order between different branches
    fed_by: str = ""  # the layer with weights whose output alone it takes, where the file has a graph

    @cached_property
    def arrays(self) -> list[Array]:
        return list({slot.array.name: slot.array for slot in self.interpretations[0].slots.values()}.values())

    @cached_property
    def signatures(self) -> frozenset[Signature]:
        return frozenset(interpretation.signature for interpretation in self.interpretations)

    def describe(self) -> str:
        """Its kind and the shape of its first array, as in "dense 10x64"."""
        kinds = " or ".join(dict.fromkeys(interpretation.kind for interpretation in self.interpretations))
        return f"{kinds} {'x'.join(map(str, self.arrays[0].shape)) or 'scalar'}"


def layer(name: str, kind: str, slots: Mapping[str, Slot]) -> CommonLayer:
    return CommonLayer(name, (Interpretation(kind, slots),), name)


def standalone_layer(array: Array) -> CommonLayer:
    """An array that belongs to no known kind of layer."""
    return layer(array.name, "tensor", {"value": identity_slot(array)})


def projections(name: str, slots: Mapping[str, Slot]) -> list[CommonLayer]:
    """The three dense layers that are stacked in one."""
    return [
        layer(dotted(name, part), "dense", {role: slot.third(index) for role, slot in slots.items()})
        for index, part in enumerate(PROJECTIONS)
    ]


def recurrent_kind(hidden: Sequence[int]) -> str | None:
    """The kind of cell that has a hidden-to-hidden matrix of this shape."""
    if len(hidden) != 2 or not hidden[1] or hidden[0] % hidden[1]:
        return None
    return RECURRENT_KINDS.get(hidden[0] // hidden[1])


def dotted(*names: str) -> str:
    return ".".join(name for name in names if name)
