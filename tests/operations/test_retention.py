import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptfs.errors import UsageError
from ckptfs.operations.retention import Candidate, Policy, kept

HOUR = 3600
NOW = 1000 * HOUR


def step(number, time=None, **facts):
    return Candidate(str(number), number, number if time is None else time, **facts)


def keeps(steps, **policy):
    return sorted(map(int, kept(steps, Policy(**policy), NOW)))


def test_the_default_keeps_everything():
    assert keeps([step(1, complete=False), step(2), step(3)]) == [1, 2, 3]


def test_each_rule_keeps_its_steps_and_the_latest():
    steps = [step(n, NOW - (11 - n) * HOUR / 2, score=abs(n - 4.1)) for n in range(1, 11)]
    assert keeps(steps, keep_last=3) == [8, 9, 10]
    assert keeps(steps, keep_every=4) == [4, 8, 10]
    assert keeps(steps, keep_every_hours=2) == [1, 3, 7, 10]
    assert keeps(steps, keep_best=2, metric="loss") == [4, 5, 10]
    assert keeps(steps, keep_best=2, metric="loss", mode="max") == [9, 10]
    assert keeps(steps, keep_younger=1.2 * HOUR) == [9, 10]
    assert keeps(steps, keep_last=2, keep_every=4) == [4, 8, 9, 10]


def test_keep_every_takes_the_first_step_past_each_multiple():
    assert keeps([step(n) for n in range(0, 3000, 390)], keep_every=1000) == [0, 1170, 2340, 2730]


def test_pinned_and_named_steps_stay():
    steps = [step(1, pinned=True), step(2), step(3, needed="the latest"), Candidate("best", None, 0)]
    assert kept(steps, Policy(keep_last=1), NOW) == {"1": "pinned", "best": "has a name", "3": "the latest"}


def test_a_rolled_back_run_keeps_the_step_it_saved_last():
    assert keeps([step(5), step(6, time=99), step(7), step(8)], keep_last=1) == [6, 8]


def test_incomplete_steps_do_not_count_and_go_only_once_abandoned():
    steps = [step(1), step(2, complete=False), step(3), step(4), step(5, complete=False)]
    assert keeps(steps, keep_last=2) == [3, 4, 5]
    assert keeps([step(1, NOW - 20, complete=False), step(2, NOW - 10)], keep_last=1) == [1, 2]


def test_a_step_that_lacks_files_displaces_no_other():
    assert keeps([step(1), step(2), step(3, partial=True)], keep_last=1) == [2, 3]


def test_a_metric_that_no_step_records_removes_nothing():
    assert keeps([step(1), step(2), step(3)], keep_best=1, metric="typo") == [1, 2, 3]


@pytest.mark.parametrize(
    "policy",
    [
        {"keep_last": 0},
        {"keep_every": 1.5},
        {"keep_younger": float("nan")},
        {"keep_best": 1},
        {"metric": "loss"},
        {"mode": "best"},
    ],
)
def test_a_policy_that_makes_no_sense_is_refused(policy):
    with pytest.raises(UsageError):
        Policy(**policy)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(0, 5)), min_size=1, max_size=15),
    st.builds(
        Policy,
        keep_last=st.none() | st.integers(1, 3),
        keep_every=st.none() | st.integers(1, 20),
        keep_every_hours=st.none() | st.integers(1, 5),
        keep_best=st.integers(1, 3),
        metric=st.just("loss"),
        mode=st.sampled_from(["min", "max"]),
    ),
)
def test_pruning_after_each_save_ends_as_pruning_once_does(saves, policy):
    everything, survivors, number = [], [], 0
    for gap, score in saves:
        number += gap
        everything.append(step(number, number * 900, score=score))
        survivors.append(everything[-1])
        names = kept(survivors, policy, NOW)
        survivors = [each for each in survivors if each.name in names]
    assert {each.name for each in survivors} == set(kept(everything, policy, NOW))
