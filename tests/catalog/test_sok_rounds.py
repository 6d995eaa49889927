"""Dumps that stop between two writes, with rounds of 4 KiB in place of SOK's 64 MiB."""

import numpy as np
import pytest

from ckptfs.adapters.tensorflow import sok
from ckptfs.catalog import sok_rounds
from tests.adapters.tensorflow.test_sok import dumped
from tests.catalog.memory_runs import Runs

ROUND = 4096


@pytest.fixture(autouse=True)
def small_rounds(monkeypatch):
    monkeypatch.setattr(sok, "ROUND_BYTES", ROUND)
    monkeypatch.setattr(sok_rounds, "ROUND_BYTES", ROUND)


def dump(runs, step, rows, width, gpus=1, slot=False):
    """Yields after each write that follows the first round."""
    per_round, weights = gpus * (ROUND // (4 * width)), np.full((rows, width), step, "float32")
    ends = [*range(per_round, rows, per_round), rows]
    for end in ends:
        runs.put(f"m/step-{step}/t-key", dumped(0, np.arange(end)))
        yield
        runs.put(f"m/step-{step}/t-weight", dumped(1, weights[:end]))
        yield
    for end in ends if slot else ():
        runs.put(f"m/step-{step}/t-Adam-m", dumped(2, weights[:end], "m"))
        yield


def widths(runs, step):
    return {tensor["shape"][1] for tensor in runs.index(f"m/{step}")["tensors"] if tensor["shape"][1:]}


@pytest.mark.parametrize("gpus", [1, 2])
@pytest.mark.parametrize(("rows", "width"), [(256, 16), (300, 16), (340, 12), (500, 10)])
def test_a_dump_is_latest_only_after_its_last_write_and_never_shows_a_wrong_width(rows, width, gpus):
    runs = Runs()
    for step in 1, 2:
        complete = []
        for _ in dump(runs, step, rows, width, gpus):
            assert widths(runs, step) <= {width}
            assert step == 1 or runs.index("m/1")["complete"]
            complete.append(runs.index(f"m/{step}")["complete"])
        assert (complete[-1], widths(runs, step), runs.node("m/latest").target) == (True, {width}, str(step))
    assert not any(complete[:-1])


def test_a_growing_table_that_stops_past_the_size_of_the_step_before_is_incomplete():
    runs = Runs()
    list(dump(runs, 1, 100, 16))
    assert [runs.index("m/2")["complete"] for _ in dump(runs, 2, 200, 16)] == [False] * 7 + [True]


def test_a_slot_that_stops_after_a_round_leaves_the_dump_incomplete():
    runs = Runs()
    assert [runs.index("m/1")["complete"] for _ in dump(runs, 1, 150, 16, slot=True)][-3:] == [False, False, True]


def test_a_copy_of_a_table_that_fills_its_rounds_is_whole_if_a_slot_or_another_step_has_its_size():
    for steps, slot in ((1,), True), ((1, 2), False):
        runs = Runs()
        for step in steps:
            list(dump(runs, step, 128, 16, slot=slot))
            runs.put(f"m/step-{step}/t-key", dumped(0, np.arange(128)))
        assert [(runs.index(f"m/{step}")["complete"], widths(runs, step)) for step in steps] == [(True, {16})] * len(
            steps
        )
