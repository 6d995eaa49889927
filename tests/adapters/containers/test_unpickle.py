import collections
import os
import pickle
import sys
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptfs.adapters.containers import unpickle
from ckptfs.adapters.sources import BytesSource
from ckptfs.errors import FormatError, Truncated
from tests.adapters.fuzzing import damaged_copies
from tests.adapters.reading import layout_of, zipped

PROTOCOLS = range(6)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text(), inner)
)
MIXED = [{"a": (1, 2.5, None), 7: [True, 2**80, -70_000, "\u00e9\n" * 9]}, collections.OrderedDict(b=b"\xff"), {1}]


def load(data):
    return unpickle.load(BytesSource(data))


@settings(derandomize=True, deadline=None, max_examples=30, database=None)
@given(VALUES, st.integers(0, 1100))
def test_plain_values_come_back_in_every_protocol(value, padding):
    whole = ["x" * padding, value, value, "y" * 70_000]
    for protocol in PROTOCOLS:
        data = pickle.dumps(whole, protocol)
        found = load(data + b"more")
        assert (found.value, found.end) == (whole, len(data))


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_pickle_that_would_run_code_runs_none(protocol, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    data = pickle.dumps({"trap": Trap(), "epoch": 3}, protocol)
    assert load(data).value["trap"].kind == "posix.mkdir"
    assert layout_of(zipped({"archive/data.pkl": data})).metadata == {"epoch": 3}
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("data", [b"cthis\ns\n)R.", b"(ithis\ns\n.", b"(cthis\ns\no.", b"Vthis\nVs\n\x93)\x81."])
def test_nothing_is_imported(data):
    assert load(data).value.kind == "this.s"
    assert "this" not in sys.modules


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_every_prefix_is_truncated_and_damage_is_a_format_error(protocol):
    data = pickle.dumps([*MIXED, bytes(300), "z" * 300], protocol)
    for length in range(len(data)):
        with pytest.raises(Truncated):
            load(data[:length])
    for copy in damaged_copies(data, protocol, 1000):
        with suppress(FormatError):
            load(copy)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"\x80\x06N.", "unknown protocol 6"),
        (b"\xff.", "damaged"),
        (b"R.", "damaged"),
        (b"h\x05.", "damaged"),
        (b"NNNs.", "damaged"),
        (b"Nq\x05h\x02.", "damaged"),
        (b"Nr\xff\xff\xff\x7f.", "damaged"),
        (b"Np0\ng-1\n.", "damaged"),
        (b"\x80\x05\x97.", "damaged"),
        (b"\x8d" + b"\x7f" * 8, "more than 256 MiB"),
        (b"N0" * 600 + b"N.", "more than 1,000 operations"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_pickle_is_refused(data, reason, monkeypatch):
    monkeypatch.setattr(unpickle, "MAX_OPERATIONS", 1000)
    with pytest.raises(FormatError, match=reason):
        load(data)


def test_keys_that_would_take_for_ever_to_hash_are_not_hashed():
    assert len(load(b"})" + b"2\x86" * 100 + b"Ns.").value) == 1
    assert len(load(b"})" + b"\x85" * 200_000 + b"Ns.").value) == 1


def test_python_2_strings_and_ordered_dicts_are_read():
    data = b"ccollections\nOrderedDict\n]](U\x01aS'\\xc3\\xa9'\nea\x85R."
    assert unpickle.as_dict(load(data).value) == {"a": "\u00e9"}


@pytest.mark.parametrize("protocol", [2, 4])
def test_an_argument_that_is_used_again_after_a_fold_keeps_its_value(protocol):
    class Call:
        def __reduce__(self):
            return print, (shared,)

    def fold(record):
        record.args = ()
        return True

    shared, later = (1, 2), ["later"]
    alone = unpickle.load(BytesSource(pickle.dumps([Call(), later, later], protocol)), 0, fold).value
    assert (alone[0].args, alone[1:]) == ((), [later, later])
    assert unpickle.load(BytesSource(pickle.dumps([Call(), shared], protocol)), 0, fold).value[1] == shared


def test_a_caller_that_wants_tensors_alone_keeps_no_long_run_of_numbers(monkeypatch):
    monkeypatch.setattr(unpickle, "_LARGE_PICKLE", 0)
    value = ["x" * 5000, [*range(3000), "last"], [0.5] * 100, [1, 2]]
    data = pickle.dumps(value, 2)
    _, indices, losses, pair = unpickle.load(BytesSource(data), 0, lambda _: False).value
    assert (indices, losses, pair) == ([None] * 3000 + ["last"], [None] * 100, [1, 2])
    assert load(data).value == value
