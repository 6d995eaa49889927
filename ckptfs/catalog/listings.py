"""What a scan finds: the entries that make up each step, and a model's steps in their orders."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, ValuesView
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rpds import HashTrieMap

from ckptfs.catalog.series import Place
from ckptfs.store.log.entries import Directory, Entry, Path
from ckptfs.system.sorted_items import SortedItems

NOTHING: "HashTrieMap[str, Any]" = HashTrieMap()


@dataclass(frozen=True, eq=False, slots=True)
class Listing:
    """The entries of a directory that make up one step. A rescan gives the same object while they stay the same."""

    name: str  # in models/
    number: int | None
    unit: str  # what the number counts: "step", "epoch", or empty for a bare integer or no number
    directory: Path
    entries: tuple[tuple[str, Entry], ...]  # by name
    shared: tuple[tuple[str, Entry], ...]  # what other steps may need too, such as MXNet's symbol file
    by_trainer: bool  # it is named as a Trainer's steps are, and a step of its model shows a Trainer
    places: tuple[Place, ...]  # of its saves, the leading one first. One with no counters is a series by itself
    written_ns: int  # roughly when it was last written, known without a walk of its directories
    save: str  # the name that the files of its leading save share

    @property
    def counters(self) -> tuple[int, ...]:
        return self.places[0].counters

    def counters_in(self, series: str) -> tuple[int, ...]:
        return next(place.counters for place in self.places if place.series == series)


class Series(NamedTuple):
    by_counters: SortedItems[Listing]
    newest_first: SortedItems[Listing]


class Steps(Mapping[str, Listing]):
    """A model's steps by name: the numbered in order, then the others.

    Its other orders are worked out when they are first asked for, and from then on carried over to changed copies.
    """

    __slots__ = ("_by_name", "_in_order", "_newest_first", "_series", "counted", "guessed", "worded")

    def __init__(self, by_name: "HashTrieMap[str, Listing]", in_order: SortedItems[Listing]) -> None:
        self._by_name, self._in_order = by_name, in_order
        # How many have a word for their counter, a counter beyond doubt, and a counter that is a guess.
        self.worded = self.counted = self.guessed = 0
        self._newest_first: SortedItems[Listing] | None = None
        self._series: dict[str, Series] | None = None

    def __getitem__(self, name: str) -> Listing:
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return (listing.name for listing in self._in_order)

    def __len__(self) -> int:
        return len(self._by_name)

    def values(self) -> ValuesView[Listing]:
        return _InOrder(self)

    @property
    def newest_first(self) -> SortedItems[Listing]:
        if self._newest_first is None:
            self._newest_first = SortedItems(lambda each: (-each.written_ns, _order(each)), self._in_order)
        return self._newest_first

    @property
    def series(self) -> Mapping[str, Series]:
        """In the order of their names. A step of several files is in the series of each."""
        if self._series is None:
            self._series = _changed_series({}, (), self._in_order)
        return self._series

    def changed(self, removed: Collection[Listing], added: Collection[Listing]) -> "Steps":
        if not (removed or added):
            return self
        by_name = self._by_name
        for listing in removed:
            by_name = by_name.remove(listing.name)
        steps = Steps(by_name.update({each.name: each for each in added}), self._in_order.changed(removed, added))
        steps.worded, steps.counted, steps.guessed = self.worded, self.counted, self.guessed
        for listings, sign in (removed, -1), (added, 1):
            for listing in listings:
                steps.worded += sign * bool(listing.unit)
                steps.counted += sign * bool(listing.counters and not listing.places[0].is_guess)
                steps.guessed += sign * any(place.is_guess for place in listing.places)
        if self and self._newest_first is not None:
            steps._newest_first = self._newest_first.changed(removed, added)
        if self and self._series is not None:
            steps._series = _changed_series(self._series, removed, added)
        return steps


class _InOrder(ValuesView[Listing]):
    _mapping: Steps

    def __iter__(self) -> Iterator[Listing]:
        return iter(self._mapping._in_order)


def _order(listing: Listing) -> tuple[int, int, int, str] | tuple[int, str, str]:
    """By number, and before that by epoch where a name has both."""
    if listing.number is None:
        return 1, listing.save, listing.name
    is_inner = len(listing.counters) > 1 and listing.counters[0] != listing.number
    return 0, listing.counters[0] if is_inner else 0, listing.number, listing.name


def _changed_series(
    before: dict[str, Series], removed: Collection[Listing], added: Collection[Listing]
) -> dict[str, Series]:
    changes: dict[str, tuple[list[Listing], list[Listing]]] = defaultdict(lambda: ([], []))
    for side, listings in enumerate((removed, added)):
        for listing in listings:
            for name in {place.series for place in listing.places}:
                changes[name][side].append(listing)
    series = dict(before)
    for name, change in changes.items():
        series[name] = Series(*(each.changed(*change) for each in before.get(name) or _new_series(name)))
    return {name: series[name] for name in sorted(series) if series[name].by_counters}


def _new_series(name: str) -> Series:
    return Series(
        SortedItems(lambda each: (each.counters_in(name), _order(each))),
        SortedItems(lambda each: (-each.written_ns, each.counters_in(name), _order(each))),
    )


NO_STEPS = Steps(NOTHING, SortedItems(_order))


class Sorting(NamedTuple):
    """What is kept of sorting a directory into steps, so that a change need not sort all of it again."""

    unsettled: frozenset[str]  # the entries that any change may bear on
    unsettled_steps: tuple[Listing, ...]
    loose: SortedItems[str]  # the other files that belong to no step, by their stems
    has_pretrained: bool


@dataclass(frozen=True, eq=False)
class Scan:
    """One directory of runs/, taken as a model."""

    directory: Directory
    below: "HashTrieMap[str, Scan]" = NOTHING  # every subdirectory, kept for the next scan
    temporary: tuple[str, ...] = ()  # the names that were left out, likewise
    steps: Steps = field(default_factory=lambda: NO_STEPS)
    models: Mapping[str, "Scan"] = NOTHING  # by their names in models/
    aliases: Mapping[str, str] = NOTHING  # symbolic links to steps: `last` -> `1200`
    holds_checkpoint: bool = False
    holds_worded_step: bool = False
    is_checkpoint: bool = False  # its files are one save, whatever it is called
    by_trainer: bool = False
    patterns: Mapping[str, str] = NOTHING  # those that the top was scanned with
    # These two are kept for the next scan, unless the directory is small.
    traits: Counter[str] | None = None  # how many of its entries have each
    sorting: Sorting | None = None
