"""SOK needs an NVIDIA GPU and its own build of TensorFlow, so these files are laid out as its `dump` does it."""

import struct

import numpy as np
import pytest

from tests.adapters.fuzzing import assert_survives_damage, damaged_copies
from tests.adapters.gathering import assert_same_arrays, gathered, values_of

DTYPES = ["int32", "int64", "uint32", "uint64", "float16", "float32", "float64"]
KEYS = np.array([3, 9, 2**63 + 1], "uint64")
WEIGHTS = np.arange(12, dtype="float32").reshape(3, 4)


def dumped(kind, values, slot=""):
    dtype = DTYPES.index(values.dtype.name)
    return struct.pack(">256sI32sI", b" " * 256, kind, slot.rjust(32).encode(), dtype) + values.tobytes()


DUMP = {
    "dump/user_0-key": dumped(0, KEYS),
    "dump/user_0-weight": dumped(1, WEIGHTS),
    "dump/user_0-Adam-m": dumped(2, WEIGHTS + 1, "m"),
    "dump/user_0-Adam-v": dumped(2, WEIGHTS + 2, "v"),
    "dump/item_0-key": dumped(0, np.array([5], "int32")),
    "dump/item_0-weight": dumped(1, np.ones((1, 2), "float16")),
    "dump/meta_info": b"\0\0\0\2",
}


def test_a_directory_of_tables_is_one_checkpoint():
    (found,) = gathered(DUMP)
    assert (found.path, set(found.files), found.problem, found.incomplete) == ("dump", set(DUMP), "", "")
    item = {"item_0.keys": np.array([5], "int32"), "item_0.values": np.ones((1, 2), "float16")}
    assert_same_arrays(values_of(found, DUMP, "model"), {"user_0.keys": KEYS, "user_0.values": WEIGHTS} | item)
    assert_same_arrays(
        values_of(found, DUMP, "optimizer"), {"user_0.Adam.m": WEIGHTS + 1, "user_0.Adam.v": WEIGHTS + 2}
    )


@pytest.mark.parametrize("rows", [2, 6])
def test_a_slot_from_an_earlier_dump_is_reported_and_left_out(rows):
    files = DUMP | {"dump/user_0-Adam-v": dumped(2, np.ones((rows, 4), "float32"), "v")}
    (found,) = gathered(files)
    assert "user_0-Adam-v is left out" in found.problem
    assert list(values_of(found, files, "optimizer")) == ["user_0.Adam.m"]
    assert not found.incomplete


@pytest.mark.parametrize("name", ["dump/user_0-key", "dump/user_0-weight"])
@pytest.mark.parametrize("size", [None, 0, 296, 299, 296 + 8 * 5])
def test_a_table_that_was_not_finished_is_incomplete(name, size):
    files = DUMP | {name: (DUMP[name] * 2)[:size]}
    if size is None:
        del files[name]
    (found,) = gathered(files)
    assert "user_0" in found.incomplete
    assert sorted(values_of(found, files, "model")) == ["item_0.keys", "item_0.values"]


@pytest.mark.parametrize("name", ["dump/user_0-key", "dump/user_0-weight", "dump/user_0-Adam-m"])
def test_damage_never_misaligns_rows(name):
    assert_survives_damage(DUMP[name], seed=1, rounds=100)
    for copy in damaged_copies(DUMP[name], seed=2, rounds=100):
        files = DUMP | {name: copy}
        (found,) = gathered(files)
        values = values_of(found, files, "model") | values_of(found, files, "optimizer")
        assert len({len(value) for name, value in values.items() if name.startswith("user")}) <= 1
