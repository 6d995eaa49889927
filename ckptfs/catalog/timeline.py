"""The model of a run: its steps in series, and what keeps each one from being resumed.

`latest`, retention, `sync` and `explain` all ask here. Nothing is read until a step is asked about.
"""

import bisect
import functools
import itertools
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from ckptfs.catalog import file_names, matorage_layers
from ckptfs.catalog.groups import is_training_state
from ckptfs.catalog.scanning import Listing, Scan
from ckptfs.catalog.step import Reader, Step
from ckptfs.store.log.entries import Directory

_NUMBER = re.compile(
    r"(?:(?<=[-_=])-)?[0-9]+(?:\.[0-9]+)?(?:e[-+][0-9]+|[kM](?![a-z]))?|(?<![a-z])(?:nan|inf)(?![a-z])"
)

Kind = Literal["incomplete", "damaged", "mixed", "lacking", "diverged"]


class Obstacle(NamedTuple):
    """Why a job should not resume from a step."""

    kind: Kind
    describe: Callable[[], str]  # it may have to read more than the verdict did

    @property
    def reason(self) -> str:
        return self.describe()


class Divergence(NamedTuple):
    weights: list[str]  # those that are no longer finite
    last_sound: Listing | None


class Timeline:
    """The steps of one model, as of one tree of runs/."""

    def __init__(self, reader: Reader, runs: Directory, model: str, scan: Scan) -> None:
        self.reader, self.runs, self.model, self.scan = reader, runs, model, scan
        self._steps: dict[Listing, Step] = {}
        self._divergences: dict[Listing, Divergence | None] = {}
        self.saw_damage = False  # so an answer may change although the tree does not

    @functools.cached_property
    def series(self) -> Mapping[str, Sequence[Listing]]:
        """Each in the order of its counters. A step of several files is in the series of each."""
        return {name: each.by_counters for name, each in self.scan.steps.series.items()}

    @property
    def is_lasting(self) -> bool:
        """Whether all that was learned so far holds for as long as the model's directory is the same."""
        return not self.saw_damage and not any(step.damaged or step.collected.links for step in self._steps.values())

    def step(self, listing: Listing) -> Step:
        if listing not in self._steps:
            self._steps[listing] = Step(self.reader, self.runs, self.model, listing)
        return self._steps[listing]

    def obstacle(self, listing: Listing) -> Obstacle | None:
        step = self.step(listing)
        if self.is_damaged(listing):
            return Obstacle("damaged", lambda: "has data that is damaged in the store")
        if not step.complete:
            kind: Kind = "damaged" if step.damaged else "incomplete"
            return Obstacle(kind, lambda: f"is incomplete: {'; '.join(step.incomplete[:3])}")
        if mixed := step.mixed:
            return Obstacle("mixed", lambda: f"mixes two saves: {mixed}")
        if not step.is_marked and (missing := self.missing_files(step)) and not self._has_later_twin(listing):
            return Obstacle("lacking", lambda: f"has nothing like {', '.join(missing[:3])}, which an earlier step has")
        if divergence := self.divergence(listing):
            more = f" and {len(divergence.weights) - 1:,} more" if divergence.weights[1:] else ""
            return Obstacle("diverged", lambda: f"has diverged: {divergence.weights[0]}{more} went NaN or infinite")
        return None

    def is_damaged(self, listing: Listing) -> bool:
        """As far as `verify` has recorded."""
        found = any(self.reader.contents.is_damaged(file.content) for file in self.step(listing).files.values())
        self.saw_damage |= found
        return found

    def missing_files(self, step: Step) -> list[str]:
        """The files that the steps before `step` have, and of whose kind it has none or fewer.

        `step` need not be in this timeline's tree: `sync` compares a local step with the stored ones.
        """
        own = _kinds(step)
        for place in step.listing.places:
            later, known = own, own
            for listing in () if file_names.is_called_best(place.series) else self._before(step.listing, place.series):
                before = self._kinds_of(listing)
                missing = before - known - _in_another_format(before, own)
                if missing and (names := self._saved_with(listing, place.series, missing, step)):
                    return names[-missing.total() :]
                if before == later:  # two in a row show what a step has. One alone may itself be cut short
                    break
                later, known = before, known | before  # what was no part of a nearer save is not asked for again
        return []

    def divergence(self, listing: Listing) -> Divergence | None:
        """The weights that are not finite in this step, and were in the last sound one."""
        if listing not in self._divergences:
            chain = [listing]
            earlier = (each for each in self._earlier(listing) if self.step(each).complete)
            while chain[-1] not in self._divergences and self.step(chain[-1]).not_finite:
                if (before := next(earlier, None)) is None:
                    break
                chain.append(before)
            sound = None
            for each in reversed(chain):
                if each not in self._divergences:
                    weights = _no_longer_finite(self.step(each), self.step(sound) if sound else None)
                    self._divergences[each] = Divergence(weights, sound) if weights else None
                sound = found.last_sound if (found := self._divergences[each]) else each
        return self._divergences[listing]

    def counts_steps(self, series: str) -> bool:
        """Whether the files of a series whose number is a guess bear it out, where they record a counter at all."""
        listings = [each for each in self.series[series] if each.number is not None]
        for unit in ("step", "epoch"):
            recorded = ((each.number or 0, progress(self.step(each)).get(unit)) for each in listings)
            # Names often count from 1, and records from 0.
            if {number - value for number, value in recorded if value is not None} in ({0}, {1}, {-1}):
                return True
        return False

    def written_after(self, listing: Listing, series: str) -> Iterator[Listing]:
        """The steps of a series that were written later than this one, newest first."""
        newest_first = self.scan.steps.series[series].newest_first
        return itertools.takewhile(lambda each: each.written_ns > listing.written_ns, newest_first)

    def _kinds_of(self, listing: Listing) -> Counter[str]:
        """As `_kinds`, without gathering the files of a large step again. Only links make them depend on the tree."""

        def lasting() -> Counter[str] | None:
            return None if self.step(listing).collected.links else _kinds(self.step(listing))

        found = self.reader.facts.get(("kinds", listing), lasting, lambda found: 2000 + 200 * len(found or ()))
        return _kinds(self.step(listing)) if found is None else found

    def _saved_with(self, listing: Listing, series: str, kinds: Counter[str], later: Step) -> list[str]:
        """The files of these kinds in a step, less those whose times show that its save did not write them.

        An export may be added to a step long afterwards, and another run may have used its number long before.
        """
        own, previous = _kinds(later), next(self._before(listing, series), None)
        files = (*self.step(listing).files.items(), *self.step(previous).files.items()) if previous else ()
        began = min((file.mtime_ns for name, file in files if _kind(name) in own), default=0)
        return [
            name
            for name, file in self.step(listing).files.items()
            if _kind(name) in kinds
            # A copy has its files in any order, and must not hide the lack of these.
            if is_training_state(name) or _kind(name) in own or began <= file.mtime_ns <= later.mtime_ns
        ]

    def _before(self, listing: Listing, series: str) -> Iterator[Listing]:
        """The steps before this one in a series, nearest first."""
        members, order = self.series.get(series, ()), _order(series)
        return map(members.__getitem__, reversed(range(bisect.bisect_left(members, order(listing), key=order))))

    def _earlier(self, listing: Listing) -> Iterator[Listing]:
        """As `_before`. A step that is alone in its series, as `last.pt` is, follows all that was written before."""
        if len(self.series[series := listing.places[0].series]) > 1:
            yield from self._before(listing, series)
        else:
            yield from self.scan.steps.newest_first.starting_at((1 - listing.written_ns,))

    def _has_later_twin(self, listing: Listing) -> bool:
        series, own = listing.places[0].series, _kinds(self.step(listing))
        members = self.series[series]
        first = bisect.bisect_right(members, listing.counters, key=_order(series))
        later = (self.step(members[index]) for index in range(first, len(members)))
        return any(_kinds(step) == own and step.complete for step in later)


def _order(series: str) -> Callable[[Listing], tuple[int, ...]]:
    return lambda listing: listing.counters_in(series)


def progress(step: Step) -> dict[str, float]:
    """The epoch and the step that its files record, in that order."""
    metadata = {} if all(name.endswith(".npy") for name in step.files) else step.metadata
    return {unit: metadata[unit] for unit in ("epoch", "step") if type(metadata.get(unit)) in (int, float)}


def _no_longer_finite(step: Step, sound: Step | None) -> list[str]:
    if not (found := step.not_finite):
        return []
    before, groups = (sound.not_finite, list(sound.grouping.groups.values())) if sound else ({}, [])
    known = {name for name in found if any(name.partition("/")[2] in group.tensors for group in groups)}
    if changed := [name for name in known if found[name] - before.get(name, frozenset())]:
        return sorted(changed)
    # With nothing to compare them with, as after Keras has numbered its layers anew: a mask or a placeholder may never
    # have been finite, but most of a model has.
    broken, model = [name for name in found.keys() - known if "nan" in found[name]], step.grouping.model
    was_finite = any(file.was_finite and file.content.not_finite for file in step.files.values())  # it was overwritten
    return sorted(broken) if was_finite or (model and 2 * len(broken) > len(model.tensors)) else []


def _kinds(step: Step) -> Counter[str]:
    """How many files of each kind a loader may need of a step. Shards count once, since their index checks them."""

    def count() -> Counter[str]:
        needed = (
            name for name in step.files if not (file_names.is_by_product(name) or file_names.is_called_best(name))
        )
        return Counter(_NUMBER.sub("0", name) for name in set(map(_whole_name, needed)))

    return step.reader.facts.get(("kinds", step.collected.digest), count, lambda found: 500 + 200 * len(found))


def _in_another_format(before: Counter[str], now: Counter[str]) -> Counter[str]:
    """The checkpoints of `before` whose place has been taken by one with another suffix."""

    def stems(kinds: Iterable[str]) -> dict[str, str]:
        return {kind: posixpath.splitext(kind)[0] for kind in kinds if file_names.names_a_checkpoint(kind)}

    new = set(stems(now.keys() - before.keys()).values())
    return Counter({kind: before[kind] for kind, stem in stems(before.keys() - now.keys()).items() if stem in new})


def _kind(name: str) -> str:
    return _NUMBER.sub("0", _whole_name(name))


def _whole_name(name: str) -> str:
    if origin := matorage_layers.origin(name):
        return "/".join(origin[1])
    directory, base = posixpath.split(name)
    return posixpath.join(directory, file_names.save_name(base))
