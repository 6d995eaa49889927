"""Sorts what a directory holds into steps and further models, and after a change, only what that can bear on.

Most entries of a large directory are settled: they belong to a step that is named by its number, or to no step.
Whatever can join such a step, link to it or take its name has that number in its own name or target. And only a save
of the same stem can claim a file that belongs to none. So a change is sorted together with those, and with the few
entries that are unsettled, such as `best.pt` and links.
"""

import itertools
import re
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from dataclasses import replace

from ckptfs.catalog import file_names
from ckptfs.catalog.escapes import free_name
from ckptfs.catalog.listings import NO_STEPS, NOTHING, Listing, Scan, Sorting
from ckptfs.catalog.saves import LATEST, POINTERS, Save, file_saves, link_target, name_steps, set_links_apart
from ckptfs.catalog.series import Place, matches, place_of
from ckptfs.store.log.entries import Directory, Entry, Path, Symlink
from ckptfs.system.sorted_items import SortedItems

TOP_MODEL = "_"  # holds the checkpoints that lie directly in runs/
TRAINER_STATE = "trainer_state.json"
TRAINER_STEP = re.compile(r"checkpoint-\d+")
CONFIGURATIONS = frozenset({"config.json", "adapter_config.json"})

_DIGITS = re.compile(r"[0-9]{1,255}")
_THOUSANDS = re.compile(r"([0-9]{1,18}(?:\.[0-9]+)?)[kKM]")
_OF_MANY_STEPS = ("-symbol.json", ".weights.json")  # these bear on steps whose numbers they lack


def as_model(bare: Scan, path: Path, pattern: str, previous: Scan | None, changed: Collection[str]) -> Scan:
    """`bare` with its steps, models and aliases. `changed` are the names that differ from `previous`."""
    part = _Part(bare, path, pattern, previous)
    if not part.take_change(changed):
        part = _Part(bare, path, pattern, previous)
        part.take_all()
    return part.sorted()


class _Part:
    """The entries of a directory that are sorted anew, and what they were taken for before."""

    def __init__(self, bare: Scan, path: Path, pattern: str, previous: Scan | None) -> None:
        self._bare, self._path, self._pattern, self._previous = bare, path, pattern, previous
        self._known = previous.steps if previous else NO_STEPS
        self._loose = SortedItems(_stem_and_name)
        self._entries: dict[str, Entry] = {}
        self._old_steps: set[Listing] = set()
        self._old_loose: set[str] = set()
        self._saves: list[Save] = []
        self._inner: list[str] = []

    def __contains__(self, name: object) -> bool:
        """Whether the directory has this name, be it in the part or not."""
        return isinstance(name, str) and name in self._bare.directory.children and not file_names.is_temporary(name)

    def take_all(self) -> None:
        self._entries = dict(self._bare.directory.children.items())
        for name in self._bare.temporary:
            del self._entries[name]
        self._old_steps = set(self._known.values())
        self._find_saves()

    def take_change(self, changed: Collection[str]) -> bool:
        """Take the entries that a change can bear on. False if that may be any of them."""
        previous = self._previous
        if not (previous and previous.sorting) or previous.by_trainer != self._bare.by_trainer:
            return False
        if 2 * len(changed) > len(self._bare.directory.children):
            return False
        if any(name.endswith(_OF_MANY_STEPS) for name in changed):
            return False
        kept, self._loose = previous.sorting, previous.sorting.loose
        self._old_steps.update(kept.unsettled_steps)
        self._take(names := {*changed, *kept.unsettled})
        self._old_loose.update(name for name in changed if name in self._loose_with(_stem(name), name))
        targets = (link_target(entry) for entry in self._entries.values() if isinstance(entry, Symlink))
        self._take_steps(_numbers(*names, *targets))
        size = -1
        while size != len(self._entries):
            size = len(self._entries)
            self._find_saves()
            self._take_steps(save.number for save in self._saves)
            claimed = {name for save in self._saves for name in self._loose_with(save.stem)}
            self._old_loose |= claimed
            self._take(claimed)
        if previous.steps.guessed and any(map(_may_claim_any_shard, self._saves)):
            return False
        return kept.has_pretrained or not self._has_pretrained()

    def sorted(self) -> Scan:
        bare, entries, inner = self._bare, self._entries, self._inner
        doubtful = {name for save in self._saves if _is_unsettled(save) for name in save.names}
        doubtful.update(name for name, entry in entries.items() if _is_link_to_sibling(entry))
        has_pretrained = self._has_pretrained()
        saves, links = set_links_apart(self._saves, entries)
        named = name_steps(saves, inner)
        loose = entries.keys() - {name for save in saves for name in save.names} - set(inner)
        fresh = [self._listing(name, save, loose) for name, save in named.items()]
        removed, added = self._old_steps.difference(fresh), [each for each in fresh if each not in self._old_steps]
        steps = self._known.changed(removed, added)

        models = _name_models(inner, bare.below, steps, self._path)
        owners = {each: name for name, save in named.items() for each in save.names} if links else {}
        aliases = {
            name: owners[target]
            for name, target in links.items()
            if target in owners and name != LATEST and name not in steps and name not in models
        }

        unsettled_steps = tuple(
            each for each in fresh if each.name != str(each.number) or any(name in doubtful for name, _ in each.entries)
        )
        unsettled = doubtful.union(inner, (name for each in unsettled_steps for name, _ in each.entries))
        if has_pretrained:
            unsettled.update(_going_with_pretrained(loose, entries))
        files = {name for name in loose - unsettled if not isinstance(entries[name], Directory)}
        settled_loose = self._loose.changed(self._old_loose - files, files - self._old_loose)
        return replace(
            bare,
            steps=steps,
            models=models or NOTHING,
            aliases=aliases or NOTHING,
            sorting=Sorting(frozenset(unsettled), unsettled_steps, settled_loose, has_pretrained),
        )

    def _take(self, names: Iterable[str]) -> None:
        self._entries.update((name, self._bare.directory.children[name]) for name in names if name in self)

    def _take_steps(self, numbers: Iterable[int | None]) -> None:
        for number in numbers:
            if (listing := self._known.get(str(number))) and listing not in self._old_steps:
                self._old_steps.add(listing)
                self._take(name for name, _ in listing.entries)

    def _loose_with(self, stem: str, first: str = "") -> Iterator[str]:
        """The settled files of no step that have this stem. With `first`, only the next from that name on."""
        found = itertools.takewhile(lambda name: _stem(name) == stem, self._loose.starting_at((stem, first)))
        return itertools.islice(found, 1 if first else None)

    def _has_pretrained(self) -> bool:
        is_configured = any(name in self for name in CONFIGURATIONS)
        return is_configured and any(file_names.is_pretrained(save.name) for save in self._saves)

    def _find_saves(self) -> None:
        path, pattern, below = self._path, self._pattern, self._bare.below
        self._saves, self._inner = file_saves(self._entries, self, path, pattern), []
        for name in sorted(filter(below.__contains__, self._entries)):
            each = below[name]
            place = place_of(name, directory=True, parent=path[-1], pattern=pattern) if path else None
            is_given = matches(name, pattern)
            if place and each.holds_worded_step and not is_given and not _is_worded(name):
                place = None
            # A Trainer's step that was cut off before its first weights is still one, and incomplete.
            begun = self._bare.by_trainer and TRAINER_STEP.fullmatch(name)
            if each.is_checkpoint or (place and (each.holds_checkpoint or begun or is_given)):
                self._saves.append(Save(name, name, place, [name]))
            elif each.steps or each.models:
                self._inner.append(name)

    def _listing(self, name: str, save: Save, loose: Collection[str]) -> Listing:
        own = tuple([(each, self._entries[each]) for each in sorted(save.names)])
        shared = tuple((each, self._bare.directory.children[each]) for each in sorted(self._shared(save, loose)))
        by_trainer = self._bare.by_trainer and any(map(TRAINER_STEP.fullmatch, save.names))
        places = (save.place or Place(save.name, ()), *save.joined)
        found, before = (own, shared, by_trainer, places, save.name), self._known.get(name)
        if before and (before.entries, before.shared, before.by_trainer, before.places, before.save) == found:
            return before
        inside = (entry.children.values() if isinstance(entry, Directory) else [entry] for _, entry in own)
        written = max((entry.mtime_ns for each in inside for entry in each), default=0)
        unit = places[0].unit
        return Listing(name, save.number, unit, self._path, own, shared, by_trainer, places, written, save.name)

    def _shared(self, save: Save, loose: Collection[str]) -> set[str]:
        """What a save's loader needs of the `loose` entries, which belong to no one step."""
        if file_names.is_pretrained(save.name) and any(name in loose for name in CONFIGURATIONS):
            return _going_with_pretrained(loose, self._entries) - {TRAINER_STATE, *POINTERS}
        symbols = {each.rpartition("-")[0] + "-symbol.json" for each in save.names if each.endswith(".params")}
        return {each for each in symbols if each in self}


def _name_models(inner: list[str], below: Mapping[str, Scan], steps: Container[str], path: Path) -> dict[str, Scan]:
    """A directory yields its name to a step and to `latest`, or at the top, to the model of the steps there."""

    def is_reserved(name: str) -> bool:
        return bool(steps) and ((name == LATEST or name in steps) if path else name == TOP_MODEL)

    taken, models = set(inner), {}
    for name in inner:
        shown = name
        while is_reserved(shown):
            shown = free_name(shown + "_", taken)
        taken.add(shown)
        models[shown] = below[name]
    return models


def _is_unsettled(save: Save) -> bool:
    """Whether an entry that does not have its number can bear on it."""
    if save.number is None or _may_claim_any_shard(save) or file_names.is_pretrained(save.name):
        return True
    return any(save.number not in _numbers(name) for name in (save.stem, *save.names))


def _may_claim_any_shard(save: Save) -> bool:
    return not save.is_counted and any(map(file_names.is_shard_index, save.names))


def _is_link_to_sibling(entry: Entry) -> bool:
    return isinstance(entry, Symlink) and "/" not in link_target(entry)


def _going_with_pretrained(names: Iterable[str], entries: Mapping[str, Entry]) -> set[str]:
    return {name for name in names if file_names.goes_with_pretrained(name, isinstance(entries[name], Directory))}


def _numbers(*names: str) -> set[int]:
    """Every number that these names could give a step."""
    text = " ".join(names)
    scaled = (round(scale * float(each)) for each in _THOUSANDS.findall(text) for scale in (1000, 1_000_000))
    return {*map(int, _DIGITS.findall(text)), *scaled}


def _stem(name: str) -> str:
    return file_names.stem(file_names.save_name(name))


def _stem_and_name(name: str) -> tuple[str, str]:
    return _stem(name), name


def _is_worded(directory: str) -> bool:
    """Any other directory with a number may be a whole job, and is one if it holds steps."""
    number = file_names.numbered(directory, directory=True)
    return bool(number and number.unit)
