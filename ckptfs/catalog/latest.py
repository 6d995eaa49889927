"""Chooses the step that a job should resume from.

Each series puts forward its furthest usable step. Of two, the one that is further on by what their files record wins.
Where they record nothing, counters decide within a series, and the later write between two.
"""

import functools
import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ckptfs.catalog import file_names
from ckptfs.catalog.groups import is_training_state
from ckptfs.catalog.scanning import Listing, Scan
from ckptfs.catalog.series import are_of_one_run
from ckptfs.catalog.step import Reader, Step
from ckptfs.catalog.timeline import Obstacle, Timeline, progress
from ckptfs.store.log.entries import Directory

_FOR_RESUMING = re.compile(
    r"(?i)(?<![a-z])(last|latest|final|current|resume|interrupt(ed)?|preempt(ed)?|emergency|checkpoint|ckpt)(?![a-z])"
)


@dataclass
class Choice:
    step: Step | None = None  # the furthest that nothing is wrong with
    reason: str = ""  # why it is that one
    diverged: Step | None = None  # one that is further on, and would be the choice had it not diverged
    passed_over: dict[Listing, Obstacle] = field(default_factory=dict)  # those that are newer than `step`


def latest_step(reader: Reader, runs: Directory, model: str, scan: Scan) -> Step | None:
    """The step of `choose`, remembered for as long as the model's directory stays the same."""
    timeline = Timeline(reader, runs, model, scan)
    if scan in reader.latest:
        listing = reader.latest[scan]
        if not (listing and timeline.is_damaged(listing)):
            return timeline.step(listing) if listing else None
    step = choose(timeline).step
    if timeline.is_lasting:
        reader.latest[scan] = step.listing if step else None
    return step


def choose(timeline: Timeline, numbered_only: bool = False) -> Choice:
    obstacle, choice = functools.cache(timeline.obstacle), Choice()
    series = {name: each for name, each in _contenders(timeline) if each[0].number is not None or not numbered_only}

    def furthest(tolerated: str) -> tuple[Step | None, str]:
        def first_usable(listings: Iterable[Listing]) -> Listing | None:
            for listing in listings:
                if not (found := obstacle(listing)) or found.kind == tolerated:
                    return listing
                choice.passed_over[listing] = found
            return None

        heads, reason = {}, "it is the last usable step of its series"
        for name, members in series.items():
            if head := first_usable(reversed(members)):
                # Names that go round, as ckpt_0, ckpt_1, ckpt_0 do, show in the order of writing.
                newest = first_usable(timeline.written_after(head, name))
                if newest and _by_record(progress(timeline.step(newest)), progress(timeline.step(head))) > 0:
                    head, reason = newest, "its files record the most progress"
                heads[head] = timeline.step(head)
        if not heads:
            return None, ""
        best, *others = sorted(heads.values(), key=lambda step: (step.mtime_ns, step.name))
        for other in others:
            wins, reason = _compare(timeline, other, best)
            best = other if wins else best
        return best, reason

    choice.step, choice.reason = furthest(tolerated="diverged")
    if choice.step and obstacle(choice.step.listing):
        choice.diverged = choice.step
        choice.step, choice.reason = furthest(tolerated="")
    if chosen := choice.step:
        passed = choice.passed_over.items()
        choice.passed_over = {each: why for each, why in passed if _is_newer(each, chosen.listing)}
    return choice


def is_later(timeline: Timeline, step: Step, other: Step) -> bool:
    """Whether the run reached `step` after `other`, be it usable or not."""
    was_written_later = step.mtime_ns > other.mtime_ns
    counters = {place.series: place.counters for place in step.listing.places}
    if shared := next((each for each in other.listing.places if each.counters and each.series in counters), None):
        is_higher = counters[shared.series] > shared.counters
        order = _by_record(progress(step), progress(other)) if is_higher != was_written_later else 0
        return order > 0 if order else is_higher
    mine, theirs = _comparable_progress(timeline, step, other)
    if not mine.keys().isdisjoint(theirs):
        return _by_record(mine, theirs) > 0
    may_follow = _is_counted(timeline, step.listing) or step.has_optimizer or _may_follow(step.listing, other.listing)
    return was_written_later and may_follow


def _contenders(timeline: Timeline) -> Iterable[tuple[str, Sequence[Listing]]]:
    """The series that a job may resume from: predictions, an optimizer or a discriminator only if there is no other."""
    series = timeline.series
    for is_minor in (file_names.is_data, is_training_state, file_names.is_aide):
        series = {name: members for name, members in series.items() if not is_minor(name)} or series
    return series.items()


def _compare(timeline: Timeline, later: Step, earlier: Step) -> tuple[bool, str]:
    """Whether the step that was written later is the one to resume from, and why the winner is."""
    both = later, earlier
    is_best = [file_names.is_called_best(step.listing.places[0].series) for step in both]
    counts = [_is_counted(timeline, step.listing) for step in both]
    mine, theirs = _comparable_progress(timeline, *both)
    if order := _by_record(mine, theirs):
        return order > 0, "its files record the most progress"
    for one, other in itertools.product(later.listing.places, earlier.listing.places):
        if one.series != other.series and are_of_one_run(one, other) and one.counters != other.counters:
            return one.counters > other.counters, "it has the highest counter"
    are_equal = not mine.keys().isdisjoint(theirs) or later.mtime_ns == earlier.mtime_ns
    if (are_equal or counts[0] != counts[1]) and later.has_optimizer != earlier.has_optimizer:
        return later.has_optimizer, "it has an optimizer"
    if is_best[0] != is_best[1]:
        return is_best[1], "a step that is called best may be an earlier one"
    if counts[0] != counts[1]:
        counted, named = both if counts[0] else both[::-1]
        if are_equal or not (named.has_optimizer or _may_follow(named.listing, counted.listing)):
            return counts[0], "it has a counter"
    if later.mtime_ns == earlier.mtime_ns and later.listing.counters != earlier.listing.counters:
        return later.listing.counters > earlier.listing.counters, "it has the highest counter"
    return True, "it was written last"


def _comparable_progress(timeline: Timeline, *steps: Step) -> list[dict[str, float]]:
    """What each step records. Against `best` or `last`, the number in a name stands in for a missing record.

    It does not between two counted series, which may be two runs whose counters say nothing of each other.
    """
    by_name = any(
        file_names.is_called_best(step.listing.places[0].series) or not _is_counted(timeline, step.listing)
        for step in steps
    )
    return [{**(_named_progress(step.listing) if by_name else {}), **progress(step)} for step in steps]


def _by_record(mine: dict[str, float], theirs: dict[str, float]) -> float:
    """Above zero if `mine` is further on. The epoch comes first, since a step may count from its start."""
    shared = (unit for unit in ("epoch", "step") if unit in mine and unit in theirs)
    return next(filter(None, (mine[unit] - theirs[unit] for unit in shared)), 0)


def _named_progress(listing: Listing) -> dict[str, float]:
    place = listing.places[0]
    if place.number is None or place.is_guess or len(place.counters) > 1:
        return {}
    return {place.unit or "step": place.number}


def _is_counted(timeline: Timeline, listing: Listing) -> bool:
    """Whether a step's name has a counter. A guessed number is none while no other save has the same kind of name."""
    place = listing.places[0]
    return bool(place.counters) and not (place.is_guess and len(timeline.series.get(place.series, ())) <= 1)


def _may_follow(named: Listing, counted: Listing) -> bool:
    """Whether a step with no counter is named as a run's newest state is, unlike `vae.pt` or `features.npy`."""
    name = file_names.stem(named.places[0].series)
    return bool(_FOR_RESUMING.search(name)) or counted.places[0].series.startswith(name)


def _is_newer(listing: Listing, chosen: Listing) -> bool:
    in_series = any(place.series == chosen.places[0].series for place in listing.places)
    return listing.written_ns > chosen.written_ns or (in_series and listing.counters > chosen.counters)
