"""Compares what models/ shows with a framework's live tensors."""

import numpy as np


def layers(mounted, step, directory="layers"):
    return {path.name.removesuffix(".npy"): np.load(path) for path in (mounted.models / step / directory).iterdir()}


def assert_equal(found, live):
    assert sorted(found) == sorted(live)
    for name, value in live.items():
        np.testing.assert_array_equal(np.asarray(found[name]), np.asarray(value), name, strict=True)


def assert_layers(mounted, step, live, directory="layers"):
    index = mounted.index(step)
    assert (index["incomplete"], index["problems"]) == ([], {})
    assert_equal(layers(mounted, step, directory), live)
