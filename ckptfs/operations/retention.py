"""Which steps of a model to keep: one pure function for `prune`, `sync` and the Python API."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from ckptfs.errors import UsageError

_ABANDONED_AFTER = 3600  # ranks may still be writing one step when the next is complete


@dataclass(frozen=True)
class Policy:
    """A step is kept if any rule keeps it. With no rule, all are."""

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
    partial: bool = False  # it lacks files that the step before it has
    pinned: bool = False
    score: float | None = None  # its value of the policy's metric
    called_best: bool = False  # as `best-epoch=3.ckpt` is
    damaged: bool = False  # an index cannot be read, or `verify` has found data that cannot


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
    yield "has a name", (step for step in steps if step.number is None)
    complete = sorted((step for step in steps if step.complete and step.number is not None), key=_number)
    yield "is damaged, and may be healed", (step for step in steps if step.damaged)
    newest = max((step.time for step in complete), default=-math.inf)
    settled = min(newest, now - _ABANDONED_AFTER)
    yield "may still be being written", (step for step in steps if not step.complete and step.time >= settled)
    if policy.keep_younger:
        yield "young", (step for step in steps if now - step.time < policy.keep_younger)
    yield from _choices(complete, policy)
    yield "the last to be called best", [step for step in complete if step.called_best][-1:]
    for _, chosen in _choices([step for step in complete if not step.partial], policy):
        yield "has files that a later step lacks", chosen
    if policy.keep_best and all(step.score is None for step in complete):
        yield f"no step records {policy.metric!r}", steps


def _choices(steps: list[Candidate], policy: Policy) -> Iterator[tuple[str, Iterable[Candidate]]]:
    """`steps` are in order. A rule's choice stays the same when the steps that it passed over are gone."""
    by_time = sorted(steps, key=lambda step: step.time)
    yield "the latest", steps[-1:]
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
