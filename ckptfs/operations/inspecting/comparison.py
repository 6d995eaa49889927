"""How the layers of one step differ from another's, and how they moved over a run."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ckptfs.adapters.arrays import nbytes
from ckptfs.adapters.layout import Tensor
from ckptfs.operations.inspecting.layers import Key, Layer, Progress, measure_all
from ckptfs.operations.inspecting.statistics import Distance, distance, is_text, statistics

ADDED, REMOVED, CHANGED, EQUAL = "added", "removed", "changed", "equal"

_Pair = tuple[Layer | None, Layer | None]


@dataclass(frozen=True)
class Difference:
    kind: str
    before: Tensor | None
    after: Tensor | None
    distance: Distance | None = None  # None unless both were read


@dataclass(frozen=True)
class LayerChange:
    """One layer at one step."""

    relative: float | None  # from the step before; None where that has no such layer, or nothing finite to compare
    equal: bool
    nan: int
    inf: int


def compare(before: Mapping[Key, Layer], after: Mapping[Key, Layer], progress: Progress) -> dict[Key, Difference]:
    """Compare two steps layer by layer. Layers that have the same chunks are not read."""
    pairs = {key: (before.get(key), after.get(key)) for key in (*after, *before)}
    sizes = (nbytes(new.tensor) if new else 0 for _, new in pairs.values())
    return dict(zip(pairs, measure_all(_difference, list(pairs.values()), sizes, progress), strict=True))


def movement(steps: Sequence[Mapping[Key, Layer]], progress: Progress) -> dict[Key, list[LayerChange | None]]:
    """Return how each layer changed at each step, or None where a step lacks it. A frozen layer is read only once."""
    jobs = [(old.get(key), new[key]) for old, new in itertools.pairwise([{}, *steps]) for key in new]
    results = iter(measure_all(_move, jobs, (nbytes(new.tensor) for _, new in jobs), progress))
    moves: dict[Key, list[LayerChange | None]] = {key: [None] * len(steps) for layers in steps for key in layers}
    for column, layers in enumerate(steps):
        for key, move in zip(layers, results, strict=False):
            earlier = moves[key][column - 1] if move.equal else None
            moves[key][column] = replace(move, nan=earlier.nan, inf=earlier.inf) if earlier else move
    return moves


def _difference(pair: _Pair) -> Difference:
    old, new = pair
    if old is None or new is None:
        return Difference(REMOVED if old else ADDED, old.tensor if old else None, new.tensor if new else None)
    before, after = old.tensor, new.tensor
    if before.shape != after.shape or _family(before.dtype) != _family(after.dtype):
        return Difference(CHANGED, before, after)
    if old.fingerprint == new.fingerprint:
        return Difference(EQUAL, before, after)
    found = distance(old.array, new.array)
    return Difference(CHANGED if found.changed or before.dtype != after.dtype else EQUAL, before, after, found)


def _family(dtype: str) -> str:
    """Tell bytes, text and numbers apart, since only values of one kind can be compared."""
    return dtype[0] if is_text(dtype) else ""


def _move(pair: tuple[Layer | None, Layer]) -> LayerChange:
    difference = _difference(pair)
    if difference.kind == EQUAL:
        return LayerChange(0.0, True, 0, 0)  # `movement` carries the counts over from the step before
    if found := difference.distance:
        return LayerChange(found.relative, not found.changed, found.nan, found.inf)
    alone = statistics(pair[1].array)
    return LayerChange(None, False, alone.nan, alone.inf)
