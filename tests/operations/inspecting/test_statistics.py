import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from ckptfs.adapters.arrays import from_numpy
from ckptfs.adapters.layout import Array
from ckptfs.adapters.sources import Computed
from ckptfs.operations.inspecting.statistics import Distance, Statistics, distance, statistics

FLOATS = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2]


def array(values, dtype=None):
    return from_numpy("x", np.asarray(values, dtype))


@pytest.mark.parametrize("seed", range(10))
def test_blocks_add_up_to_what_numpy_finds_in_the_whole(seed):
    dice = np.random.default_rng(seed)
    size = int(dice.integers(100, 400_000))
    old, new = ((dice.normal(size=size) + np.linspace(0, 9, size)).astype(FLOATS[n]) for n in (seed % 5, seed // 2))
    for values in (old, new):
        values[dice.integers(30, size=9) * (size // 30)] = dice.choice([np.nan, np.inf, -np.inf], 9)
    a, b = old.astype(float), new.astype(float)
    finite, counts = b[np.isfinite(b)], (np.isnan(b).sum(), np.isinf(b).sum())
    expected = (finite.mean(), finite.std(), finite.min(), finite.max(), *counts)
    assert tuple(vars(statistics(array(new))).values()) == pytest.approx(expected)
    changed = (~np.isclose(a, b, 0, 0, equal_nan=True)).sum()
    a, b = (each[np.isfinite(a) & np.isfinite(b)] for each in (a, b))
    expected = (changed, abs(b - a).max(), np.linalg.norm(b - a) / max(map(np.linalg.norm, (a, b))), *counts)
    assert tuple(vars(distance(array(old), array(new))).values()) == pytest.approx(expected)


def test_a_large_mean_does_not_swallow_the_deviation():
    assert statistics(array(1e9 + np.arange(400_000) % 2)).std == pytest.approx(0.5)


def test_integers_are_compared_exactly():
    found = distance(array([2**62, 5]), array([2**62 + 1, 5]))
    assert (found.changed, found.largest) == (1, 1)
    assert distance(array([-128], "int8"), array([127], "int8")).largest == 255


def test_arrays_that_are_not_plain_floats():
    assert statistics(array([], "float32")) == statistics(array(["a"])) == Statistics()
    assert statistics(array([np.nan])) == Statistics(nan=1)
    assert statistics(array([3 + 4j])).max == 5 and statistics(array([True, False])).mean == 0.5
    assert distance(array(["a", "b"]), array(["a", "bc"])) == Distance(1)
    assert distance(array([1j]), array([-1j])) == Distance(1, 2, 2)
    assert distance(array(0.0), array(0.0)) == Distance(0, 0, 0)
    assert distance(array([0.0]), array([3.0])).relative == 1
    assert distance(array([1.0]), array([np.nan])) == Distance(1, nan=1)
    assert distance(array([1e-170]), array([3e-162])).changed == 1


def test_memory_does_not_grow_with_the_array():
    huge = Array("x", "float32", (1 << 24,), lambda: Computed(1 << 26, 1 << 19, lambda _, length: bytes(length)))
    tracemalloc.start()
    try:
        assert statistics(huge).max == distance(huge, huge).changed == 0
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
