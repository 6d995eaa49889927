"""Which steps of a model to keep: one pure function for `prune`, `sync` and the Python API."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Literal

from ckptfs.errors import UsageError

_ABANDONED_AFTER = 3600  # ranks may still be writing one step when the next is complete


@dataclass(frozen=True)
class Policy:
    """A step is kept if any rule keeps it. With no rule, all are. Each rule counts within a series."""

    keep_last: int | None = None
    keep_every: int | None = None
    keep_every_hours: float | None = None
    keep_best: int | None = None
    metric: str | None = None
    mode: Literal["min", "max"] = "min"
    keep_younger: float | None = None  # seconds

    def __post_init__(self) -> None:
        for name in ("keep_last", "keep_every", "keep_best"):
            if (count := getattr(self, name)) is not None and not (isinstance(count, int) and count > 0):
                raise UsageError(f"{name} must be a whole number of 1 or more, not {count!r}")
        for name in ("keep_every_hours", "keep_younger"):
            if (span := getattr(self, name)) is not None and not (isinstance(span, int | float) and span > 0):
                raise UsageError(f"{name} must be a number above 0, not {span!r}")
        if self.mode not in ("min", "max"):
            raise UsageError(f"mode must be 'min' or 'max', not {self.mode!r}")
        if bool(self.keep_best) != bool(self.metric):
            raise UsageError("keep_best and metric go together: give both or neither")

    @property
    def keeps_everything(self) -> bool:
        return not (self.keep_last or self.keep_every or self.keep_every_hours or self.keep_best or self.keep_younger)


@dataclass(frozen=True)
class Candidate:
    """What retention needs to know of a step."""

    name: str
    number: int | None
    time: float  # when it was last written
    complete: bool = True
    partial: bool = False  # it lacks files that the step before it has, or mixes two saves
    pinned: bool = False
    score: float | None = None  # its value of the policy's metric
    damaged: bool = False  # an index cannot be read, or `verify` has found data that cannot
    diverged: bool = False
    # Its counters in each series that it is in: a step of several files is in several.
    places: tuple[tuple[str, tuple[int, ...]], ...] = ()
    needed: str = ""  # why it stays whatever the rules, if it does


def kept(steps: Sequence[Candidate], policy: Policy, now: float) -> dict[str, str]:
    """The steps to keep, each with the first reason for it. The others may go."""
    reasons: dict[str, str] = {}
    for reason, chosen in _rules(steps, policy, now):
        for step in chosen:
            reasons.setdefault(step.name, reason)
    return reasons


def _rules(steps: Sequence[Candidate], policy: Policy, now: float) -> Iterator[tuple[str, Iterable[Candidate]]]:
    if policy.keeps_everything:
        yield "no rule was given", steps
    yield "pinned", (step for step in steps if step.pinned)
    yield from ((step.needed, [step]) for step in steps if step.needed)
    yield "has a name", (step for step in steps if step.number is None)
    yield "is damaged, and may be healed", (step for step in steps if step.damaged)
    if policy.keep_younger:
        yield "young", (step for step in steps if now - step.time < policy.keep_younger)
    series = defaultdict(list)
    for step in (step for step in steps if step.number is not None):
        for name, counters in step.places or [("", (_number(step),))]:
            series[name].append((counters, step))
    for members in series.values():
        yield from _in_series([step for _, step in sorted(members, key=itemgetter(0))], policy, now)
    if policy.keep_best and all(step.score is None for step in steps):
        yield f"no step records {policy.metric!r}", steps


def _in_series(steps: list[Candidate], policy: Policy, now: float) -> Iterator[tuple[str, Iterable[Candidate]]]:
    complete = [step for step in steps if step.complete]
    settled = min(max((step.time for step in complete), default=-math.inf), now - _ABANDONED_AFTER)
    yield "may still be being written", (step for step in steps if not step.complete and step.time >= settled)
    yield from _choices(complete, policy)
    yield "the last of its series", steps[-1:]
    whole = [step for step in complete if not step.partial]
    for _, chosen in _choices(whole, policy):
        yield "has files that a later step lacks", chosen
    yield "the last that has not diverged", [step for step in whole if not step.diverged][-1:]


def _choices(steps: list[Candidate], policy: Policy) -> Iterator[tuple[str, Iterable[Candidate]]]:
    """`steps` are in order. A rule's choice stays the same when the steps that it passed over are gone."""
    by_time = sorted(steps, key=lambda step: step.time)
    yield "the last of its series", steps[-1:]
    yield "saved most recently", by_time[-1:]
    if policy.keep_last:
        yield f"among the last {policy.keep_last}", steps[-policy.keep_last :]
    if every := policy.keep_every:
        reached = [step for step in steps if not 0 < _number(step) < every]
        yield f"one every {every} steps", _firsts(reached, lambda step: _number(step) // every)
    if hours := policy.keep_every_hours:
        yield f"one every {hours:g} hours", _firsts(by_time, lambda step: step.time // (3600 * hours))
    if policy.keep_best:
        sign = 1 if policy.mode == "min" else -1
        scored = sorted((step for step in steps if step.score is not None), key=lambda step: sign * (step.score or 0))
        yield f"among the best {policy.keep_best} by {policy.metric}", scored[: policy.keep_best]


def _firsts(steps: list[Candidate], period: Callable[[Candidate], float]) -> Iterable[Candidate]:
    return {period(step): step for step in reversed(steps)}.values()


def _number(step: Candidate) -> int:
    return step.number or 0
