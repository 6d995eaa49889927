"""Finds the models and steps in a tree of runs/. It goes by names and formats alone, and so reads nothing."""

import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from rpds import HashTrieMap

from ckptfs.adapters.layout import MAX_NESTING
from ckptfs.catalog import file_names
from ckptfs.catalog.escapes import free_name
from ckptfs.catalog.groups import INDEX, LAYER_SUFFIXES, LAYERS, SOURCE, is_training_state
from ckptfs.catalog.series import Place, matches, place_of
from ckptfs.store.log.entries import Directory, Entry, File, Path, Symlink, is_external

LATEST = "latest"
TOP_MODEL = "_"  # holds the checkpoints that lie directly in runs/
TRAINER_STATE = "trainer_state.json"
TRAINER_ARGUMENTS = "training_args.bin"
POINTERS = (LATEST, "latest_checkpointed_iteration.txt")  # DeepSpeed's and Megatron's record of the last whole save
# Files that make their directory one checkpoint: SavedModel, Orbax.
DIRECTORY_MARKERS = frozenset({"saved_model.pb", "_CHECKPOINT_METADATA"})

_NOTHING: Mapping[str, Any] = HashTrieMap()
_TRAINER_STEP = re.compile(r"checkpoint-\d+")
_DEEPSPEED_FILES = ("mp_rank_00_model_states.pt", "mp_rank_00_optim_states.pt")
_DIGITS = re.compile(r"[0-9]{1,255}")
_THOUSANDS = re.compile(r"([0-9]{1,18}(?:\.[0-9]+)?)[kKM]")
CONFIGURATIONS = frozenset({"config.json", "adapter_config.json"})
_OF_MANY_STEPS = ("-symbol.json", ".weights.json")  # these bear on steps whose numbers they lack
_LAYER_NAME = re.compile(r".*\.(weight|bias)\.(npy|safetensors)", re.DOTALL)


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

    @property
    def counters(self) -> tuple[int, ...]:
        return self.places[0].counters


@dataclass(frozen=True, eq=False)
class Scan:
    """One directory of runs/, taken as a model."""

    directory: Directory
    below: Mapping[str, "Scan"] = _NOTHING  # every subdirectory, kept for the next scan
    temporary: tuple[str, ...] = ()  # the names that were left out, likewise
    steps: Mapping[str, Listing] = _NOTHING  # the numbered in order, then the others by name
    models: Mapping[str, "Scan"] = _NOTHING  # by their names in models/
    aliases: Mapping[str, str] = _NOTHING  # symbolic links to steps: `last` -> `1200`
    holds_checkpoint: bool = False
    holds_worded_step: bool = False
    is_checkpoint: bool = False  # its files are one save, whatever it is called
    by_trainer: bool = False
    patterns: Mapping[str, str] = _NOTHING  # those that the top was scanned with


@dataclass(slots=True)
class _Save:
    stem: str
    name: str  # with its suffix
    place: Place | None
    names: list[str]  # its entries
    joined: tuple[Place, ...] = ()  # of the other saves that make one step with it

    @property
    def number(self) -> int | None:
        return self.place.number if self.place else None

    @property
    def is_counted(self) -> bool:
        """Whether its name leaves no doubt that it is one step of many."""
        return bool(self.place and not self.place.is_guess)


def scan(runs: Directory, previous: Scan | None = None, patterns: Mapping[str, str] = _NOTHING) -> Scan:
    """The top of models/. Only the directories that changed since `previous` are looked at.

    `patterns` has the step patterns that are set for the store, by model.
    """
    top = _scan(runs, (), previous if previous and dict(previous.patterns) == dict(patterns) else None, patterns)
    if top is previous:
        return top
    own = {TOP_MODEL: Scan(runs, steps=top.steps, aliases=top.aliases)} if top.steps else {}
    return replace(top, models={**own, **top.models}, patterns=patterns)


def all_models(top: Scan, name: str = "") -> Iterator[tuple[str, Scan]]:
    """Every model that has steps, with its path in models/."""
    for child, model in top.models.items():
        path = posixpath.join(name, child)
        if model.steps:
            yield path, model
        yield from all_models(model, path)


def _scan(directory: Directory, path: Path, previous: Scan | None, patterns: Mapping[str, str]) -> Scan:
    if previous and previous.directory is directory:
        return previous
    known = previous.below if previous else {}
    entries = dict(directory.children.items())
    temporary = [name for name in previous.temporary if name in entries] if previous else []
    temporary += filter(file_names.is_temporary, entries.keys() - set(previous.directory.children if previous else ()))
    for name in temporary:
        del entries[name]
    below: Mapping[str, Scan] = {
        name: _scan(entry, (*path, name), known.get(name), patterns)
        for name, entry in entries.items()
        if isinstance(entry, Directory) and len(path) < MAX_NESTING
    }
    bare = Scan(directory, below or _NOTHING, tuple(temporary))
    pattern = patterns.get("/".join(path) or TOP_MODEL, "")
    files = [name for name, entry in entries.items() if _is_checkpoint_file(name, entry, pattern)]
    marked = not DIRECTORY_MARKERS.isdisjoint(entries)
    if not (files or marked or pattern or any(each.holds_checkpoint for each in below.values())):
        return bare
    layers = len(path) > 1 and _are_layers(path[-1], files)
    # The files of layers are not steps themselves, unless other checkpoints keep their directory from being one.
    copied_step = len(path) > 1 and INDEX in entries and SOURCE in below
    if copied_step or (layers and not any(each.holds_checkpoint for each in below.values())):
        return replace(bare, holds_checkpoint=True, is_checkpoint=True)
    model = _as_model(bare, path, entries, files, previous, pattern)
    if model.holds_worded_step or any(each.counters and not each.places[0].is_guess for each in model.steps.values()):
        return model
    is_checkpoint = (
        marked
        or layers
        or any(map(_is_piece_of_directory, files))
        or (len(path) > 1 and any(name.endswith(_DEEPSPEED_FILES) for name in files))  # a tag such as "best"
        or (len(path) > 1 and path[-1] == "release" and any(name.startswith("mp_rank_") for name in below))  # Megatron
        or (len(path) > 1 and LAYERS in below and below[LAYERS].is_checkpoint)
        or (LATEST in entries and bool(path) and path[-1].endswith(".ckpt"))  # Lightning with DeepSpeed
    )
    return replace(model, is_checkpoint=True) if is_checkpoint else model


def _as_model(
    bare: Scan, path: Path, entries: Mapping[str, Entry], files: list[str], previous: Scan | None, pattern: str
) -> Scan:
    """Sorts what a directory holds into steps and further models."""
    below = bare.below
    by_trainer = any(
        _TRAINER_STEP.fullmatch(name) and (TRAINER_STATE in children or TRAINER_ARGUMENTS in children)
        for name, children in ((name, each.directory.children) for name, each in below.items())
    )
    known = previous.steps if previous else _NOTHING
    settled, entries = _settled(previous, entries) if previous and previous.by_trainer == by_trainer else ([], entries)
    saves, inner = _saves(entries, sorted(filter(entries.__contains__, files)), path, pattern), []
    for name, each in sorted((name, each) for name, each in below.items() if name in entries):
        place = place_of(name, directory=True, parent=path[-1], pattern=pattern) if path else None
        is_given = matches(name, pattern)
        if place and each.holds_worded_step and not is_given and not _is_worded(name):
            place = None
        # A Trainer's step that was cut off before its first weights is still one, and incomplete.
        begun = by_trainer and _TRAINER_STEP.fullmatch(name)
        if each.is_checkpoint or (place and (each.holds_checkpoint or begun or is_given)):
            saves.append(_Save(name, name, place, [name]))
        elif each.steps or each.models:
            inner.append(name)
    saves, links = _set_links_apart(saves, entries)
    named = _name_steps(saves, inner)
    loose = entries.keys() - {name for save in saves for name in save.names} - set(inner)
    fresh = [_listing(name, save, path, entries, loose, by_trainer, known.get(name)) for name, save in named.items()]
    numbered = sorted((*settled, *(each for each in fresh if each.number is not None)), key=_order)
    listings = {each.name: each for each in (*numbered, *(each for each in fresh if each.number is None))}

    reserved = set() if not listings else {LATEST, *listings} if path else {TOP_MODEL}
    taken, models = {*reserved, *inner}, {}
    for name in inner:
        shown = free_name(name, taken) if name in reserved else name
        taken.add(shown)
        models[shown] = below[name]
    owners = {each: name for name, save in named.items() for each in save.names} if links else {}
    aliases = {
        name: owners[target]
        for name, target in links.items()
        if target in owners and name != LATEST and name not in listings and name not in models
    }
    worded = any(each.unit for each in listings.values()) or any(each.holds_worded_step for each in below.values())
    return Scan(
        bare.directory,
        below,
        bare.temporary,
        listings,
        models or _NOTHING,
        aliases or _NOTHING,
        True,
        worded,
        by_trainer=by_trainer,
    )


def _settled(previous: Scan, entries: Mapping[str, Entry]) -> tuple[list[Listing], Mapping[str, Entry]]:
    """The numbered steps that a change cannot have touched, and the entries that are left to be sorted again.

    Whatever can join a numbered step, link to it or take its name has that number in its own name or target.
    """
    before = previous.directory.children
    rest, unchanged = dict(entries), []
    for listing in previous.steps.values():
        if listing.name == str(listing.number):
            for name, entry in listing.entries:
                if rest.get(name) is not entry or isinstance(entry, Symlink):
                    break
            else:
                unchanged.append(listing)
                for name, _ in listing.entries:
                    del rest[name]
    symbols = {name for listing in unchanged if listing.shared for name, _ in listing.shared}
    if any(name.endswith(_OF_MANY_STEPS) and before.get(name) is not entries.get(name) for name in (*rest, *symbols)):
        return [], entries
    targets = [_target(entry) for entry in rest.values() if isinstance(entry, Symlink)]
    changed = " ".join([*rest, *targets])
    scaled = (round(scale * float(each)) for each in _THOUSANDS.findall(changed) for scale in (1000, 1_000_000))
    touched = {*map(int, _DIGITS.findall(changed)), *scaled}
    rest.update(pair for listing in unchanged if listing.number in touched for pair in listing.entries)
    return [listing for listing in unchanged if listing.number not in touched], rest


def _listing(
    name: str,
    save: _Save,
    path: Path,
    entries: Mapping[str, Entry],
    loose: Collection[str],
    by_trainer: bool,
    before: Listing | None,
) -> Listing:
    own = tuple([(each, entries[each]) for each in sorted(save.names)])
    shared = tuple((each, entries[each]) for each in sorted(_shared(save, entries, loose)))
    by_trainer = by_trainer and any(map(_TRAINER_STEP.fullmatch, save.names))
    places = (save.place or Place(save.name, ()), *save.joined)
    if before and (before.entries, before.shared, before.by_trainer, before.places) == (
        own,
        shared,
        by_trainer,
        places,
    ):
        return before
    inside = (entry.children.values() if isinstance(entry, Directory) else [entry] for _, entry in own)
    written_ns = max((entry.mtime_ns for each in inside for entry in each), default=0)
    return Listing(name, save.number, places[0].unit, path, own, shared, by_trainer, places, written_ns)


def _shared(save: _Save, entries: Mapping[str, Entry], loose: Collection[str]) -> set[str]:
    """What a save's loader needs of the `loose` entries, which belong to no one step."""
    if file_names.is_pretrained(save.name) and any(name in loose for name in CONFIGURATIONS):
        needed = {each for each in loose if file_names.goes_with_pretrained(each, isinstance(entries[each], Directory))}
        return needed - {TRAINER_STATE, *POINTERS}
    symbols = {each.rpartition("-")[0] + "-symbol.json" for each in save.names if each.endswith(".params")}
    return {each for each in symbols if each in entries}


def _order(listing: Listing) -> tuple[int, int, str]:
    """By number, and before that by epoch where a name has both."""
    is_inner = len(listing.counters) > 1 and listing.counters[0] != listing.number
    return listing.counters[0] if is_inner else 0, listing.number or 0, listing.name


def _is_worded(directory: str) -> bool:
    """Any other directory with a number may be a whole job, and is one if it holds steps."""
    number = file_names.numbered(directory, directory=True)
    return bool(number and number.unit)


def _saves(entries: Mapping[str, Entry], files: list[str], path: Path, pattern: str) -> list[_Save]:
    """The checkpoint files of a directory by the save that wrote them, each with the files that share its stem."""
    saves: dict[str, _Save] = {}
    for name in files:
        index = file_names.keras_index(name)
        shared = file_names.save_name(index if index and index in entries else name)
        if shared not in saves:
            place = place_of(shared, parent=path[-1] if path else "", pattern=pattern)
            saves[shared] = _Save(file_names.stem(shared), shared, place, [])
        saves[shared].names.append(name)
    for save in list(saves.values()):
        if not save.is_counted and len(save.names) == 1 and file_names.is_shard_index(save.names[0]):
            # Only the index knows the names of these shards, so it gets every file that could be one.
            suffix = posixpath.splitext(save.name)[1]
            for other in list(saves.values()):
                if other is not save and not other.is_counted and other.name.endswith(suffix) and save.name in saves:
                    save.names += saves.pop(other.name).names
    if saves:
        stems = {save.stem: save for save in reversed(saves.values())}
        for name in entries.keys() - files:
            if not isinstance(entries[name], Directory) and name not in POINTERS:
                shared = file_names.save_name(name)
                if owner := saves.get(shared) or stems.get(file_names.stem(shared)):
                    owner.names.append(name)
    return list(saves.values())


def _set_links_apart(saves: list[_Save], entries: Mapping[str, Entry]) -> tuple[list[_Save], dict[str, str]]:
    """The saves less the symbolic links that are only other names for one of them, and those links' targets."""
    links = {name: _target(entry) for name, entry in sorted(entries.items()) if isinstance(entry, Symlink)}
    if not links:
        return saves, {}
    owners = {name: save for save in saves for name in save.names}
    aliases, dropped = {}, set()
    for name, target in links.items():
        if target in owners and target not in links:
            save, other = owners.get(name), owners[target]
            if not save:
                aliases[name] = target
            elif save.names == [name] and (not save.is_counted or save.number == other.number):
                aliases[save.stem] = target
                dropped.add(name)
    return [save for save in saves if save.names[0] not in dropped], aliases


def _name_steps(saves: list[_Save], models: list[str]) -> dict[str, _Save]:
    """A step is named by its number. One that has none, or yields it to another, goes by its stem or its full name."""
    by_number: dict[int | None, list[_Save]] = defaultdict(list)
    for save in saves:
        by_number[save.number].append(save)
    others, names = by_number.pop(None, []), {}
    for number, same in by_number.items():
        names[str(number)], *rest = _join(same)
        others += rest
    others.sort(key=lambda save: save.name)
    taken = {LATEST, ".", "..", *names, *models}
    wanted = Counter(name for save in others for name in {save.stem, save.name})
    for save in others:
        name = free_name(save.stem if wanted[save.stem] == 1 and save.stem not in taken else save.name, taken)
        taken.add(name)
        names[name] = save
    return names


def _join(saves: list[_Save]) -> list[_Save]:
    """The steps that saves with one number make, the furthest first.

    `G_100.pth` and `D_100.pth` are one step. `epoch_0_step_100.pt`, `epoch_1_step_100.pt` and `epoch_100.pt` are three.
    """
    if len(saves) == 1:
        return saves
    steps: dict[object, _Save] = {}
    ranked = []
    for save in saves:
        assert save.place
        is_part = is_training_state(save.name) or file_names.is_aide(save.name)
        key = save.is_counted, save.place.unit != "epoch", save.place.counters, str(save.place.others)
        ranked.append((not is_part, key, save.place, save))
    for stands_alone, key, place, save in sorted(ranked, key=lambda each: each[:2], reverse=True):
        furthest = next(iter(steps.values()), save)
        first = steps.get(key) or (save if stands_alone or place.others else furthest)
        if first is save:
            steps[key] = save
        else:
            first.names += save.names
            first.joined += (place,)
    return list(steps.values())


def _is_checkpoint_file(name: str, entry: Entry, pattern: str) -> bool:
    if isinstance(entry, Directory) or name == TRAINER_ARGUMENTS:
        return False
    if matches(name, pattern):
        return True
    if is_external(entry) and file_names.suggests_a_checkpoint(name):
        return True
    return (isinstance(entry, File) and bool(entry.content.format)) or file_names.names_a_checkpoint(name)


def _is_piece_of_directory(name: str) -> bool:
    """Whether a file is of a writer that saves whole directories: torch.distributed.checkpoint, SOK."""
    return name == ".metadata" or name.endswith((".distcp", "-key"))


def _are_layers(directory: str, files: list[str]) -> bool:
    if not files or not all(name.endswith(LAYER_SUFFIXES) for name in files):
        return False
    layers = sum(
        bool(_LAYER_NAME.fullmatch(name)) or (name.endswith(".npy") and not file_names.numbered(name)) for name in files
    )
    return directory == LAYERS or (len(files) > 1 and 2 * layers > len(files))


def _target(link: Symlink) -> str:
    return posixpath.normpath(os.fsdecode(link.target))
