"""One step of a model: its files, whether it is complete, and its tensors. Nothing is read until it is asked for."""

import functools
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

from ckptfs.adapters import optimizers
from ckptfs.adapters.arrays import bind
from ckptfs.adapters.layout import MODEL, Array, Layout, Member, Source, Tensor
from ckptfs.adapters.metadata import BEST
from ckptfs.catalog import (
    end_markers,
    file_names,
    loader_paths,
    matorage_layers,
    name_metrics,
    overwrites,
    pointers,
    reindexing,
    world_sizes,
)
from ckptfs.catalog.groups import LAYERS, Grouping, group_tensors
from ckptfs.catalog.members import StepFiles, collect, follow, with_tables_checked
from ckptfs.catalog.nodes import Contents
from ckptfs.catalog.not_finite import weights_not_finite
from ckptfs.catalog.pointers import Pointer
from ckptfs.catalog.scanning import TRAINER_STATE, Listing, Scan
from ckptfs.errors import Damaged, FormatError, NotFound
from ckptfs.store.backends.interface import Archived
from ckptfs.store.log.entries import Content, Directory, File, Path, find, version_of
from ckptfs.system.memo import Memo

_PARSERS = 8  # external objects are parsed by range, which is mostly waiting
_SELF_CONTAINED = (*file_names.STRICT_SUFFIXES, ".ckpt", ".params")


@dataclass(frozen=True)
class Reader:
    """What the steps of a store share. Each kind of value has its own memory, so small ones do not push out large."""

    contents: Contents
    listings: Memo = field(default_factory=lambda: Memo(8 << 20))
    facts: Memo = field(default_factory=lambda: Memo(16 << 20))
    groupings: Memo = field(default_factory=lambda: Memo(48 << 20))
    texts: Memo = field(default_factory=lambda: Memo(8 << 20))
    latest: WeakKeyDictionary[Scan, Listing | None] = field(default_factory=WeakKeyDictionary)


@dataclass(frozen=True)
class _Facts:
    incomplete: tuple[str, ...]
    metadata: Mapping[str, Any]
    path: str  # relative to the step's base
    problems: Mapping[str, str]  # of the files that are not checkpoints
    has_optimizer: bool
    census: world_sizes.Census
    peers: overwrites.Peers


class _PartlyDamaged(Exception):
    """Carries a result past a Memo, which must not keep it: the store may be repaired."""

    def __init__(self, result: Any) -> None:
        self.result = result


class Step:
    """A step as of one tree of runs/. Members that read raise the store's errors."""

    def __init__(
        self, reader: Reader, runs: Directory, model: str, listing: Listing, collected: StepFiles | None = None
    ) -> None:
        self.reader, self.runs, self.model, self.listing = reader, runs, model, listing
        self.name, self.number = listing.name, listing.number
        self._grouping: Grouping | None = None
        self._collected = collected
        self.damaged = False  # an index could not be read, so what is known now must not be remembered

    @property
    def paths(self) -> list[Path]:
        """The files and directories below runs/ that are this step's alone."""
        return [self.home] if self.home else [(*self.listing.directory, name) for name, _ in self.listing.entries]

    @functools.cached_property
    def home(self) -> Path | None:
        """The directory in runs/ of a matorage save, whose `listing` and `files` have names that are not there."""
        entry = self.listing.entries[0][1]
        layers = find(entry, (LAYERS,)) if isinstance(entry, Directory) else None
        found = isinstance(layers, Directory) and matorage_layers.origin(next(iter(layers.children), ""))
        return found[0] if found else None

    def path_of(self, name: str) -> Path:
        """Where one of `files` is below runs/."""
        if not self.home:
            return (*self.collected.base, *name.split("/"))
        save, layer = matorage_layers.origin(name) or (self.home[:-1], (name,))
        return (*save, *layer)

    @property
    def collected(self) -> StepFiles:
        if self._collected is None:
            gather = functools.partial(collect, self.runs, self.listing)
            found = self.reader.listings.get(self.listing, gather, _files_size)
            if found.links:
                followed = (follow(self.runs, link) for link in found.links)
                targets = tuple((version_of(each), isinstance(each, File) and each.mtime_ns) for each in followed)
                found = self.reader.listings.get((self.listing, targets), gather, _files_size)
            self._collected = with_tables_checked(self.runs, self.listing, found) if found.doubtful else found
        return self._collected

    @property
    def files(self) -> Mapping[str, File]:
        """All its files, shared ones too, by their paths relative to `collected.base`."""
        return self.collected.files

    @property
    def own_files(self) -> list[File]:
        """Without those that other steps need too."""
        shared = dict(self.listing.shared)
        return [file for name, file in self.files.items() if name not in shared]

    @property
    def mtime_ns(self) -> int:
        return self.collected.mtime_ns

    @property
    def grouping(self) -> Grouping:
        if self._grouping is None:
            try:
                self._grouping = self.reader.groupings.get(self.collected.digest, self._group, _grouping_size)
            except _PartlyDamaged as partly:
                self._grouping, self.damaged = partly.result, True
        assert self._grouping
        return self._grouping

    @property
    def metadata(self) -> Mapping[str, Any]:
        """What its files record: "step", "epoch" and "metrics" where they have them. Their names may add metrics."""
        return name_metrics.added_to(self._recorded(), (name for name, _ in self.listing.entries))

    def _recorded(self) -> Mapping[str, Any]:
        if self._grouping is None and self._is_one_whole_file():  # then its tensors need not be sorted into groups
            content, contents = next(iter(self.files.values())).content, self.reader.contents
            with suppress(Damaged):
                return self.reader.facts.get(("metadata", content.id), lambda: contents.layout(content).metadata, _size)
        return self._facts().metadata

    @property
    def problems(self) -> dict[str, str]:
        """By file, what it holds that is not shown."""
        return {**self.grouping.problems, **self._facts().problems}

    @property
    def numbers(self) -> dict[str, float]:
        """Its metrics, and then the other numbers in its metadata."""
        inner = self.metadata.get("metrics")
        metrics = inner if isinstance(inner, Mapping) else {}
        values = {**metrics, **self.metadata, **metrics}
        return {name: value for name, value in values.items() if type(value) in (int, float)}

    @property
    def not_finite(self) -> Mapping[str, frozenset[str]]:
        """The weights that hold "nan" or "inf", by GROUP/NAME. Nothing is read unless a file has such values."""
        return weights_not_finite(self.files, lambda: self.grouping)

    @property
    def incomplete(self) -> list[str]:
        """Why the step is not complete; empty when it is."""
        reasons = [f"{name} is a link to no file in runs/" for name in self.collected.broken]
        reasons += [*self.collected.cut.values(), *end_markers.unfinished(self.runs, self.listing)]
        if self._is_one_whole_file():
            return reasons + self._behind_pointer(world_sizes.Census())
        facts = self._facts()
        reasons = [*reasons, *facts.incomplete] or self._cut_short()
        if end_markers.API_METADATA not in self.files:  # which saves a step in one commit
            reasons += overwrites.ahead_of_metadata(facts.peers, self.files)
        return reasons or self._behind_pointer(facts.census)

    @property
    def complete(self) -> bool:
        return not self._cut_short() and not self.incomplete

    @property
    def is_marked(self) -> bool:
        """Whether a writer's own marker or world size vouches for the whole step, and not only for a part of it."""
        if self.listing.by_trainer or end_markers.has_marker(self.files):
            return True
        if self._is_one_whole_file():
            return False
        census = self._facts().census
        if census.covers_step or not census.pointer or census.no_optimizer:
            return census.covers_step
        # A later tag says nothing of a save that was killed before it.
        tag = self._pointer_tag(census.pointer)
        return tag is not None and tag == census.pointer.tag(self.collected.base[-1:])

    @property
    def mixed(self) -> str:
        """Why the step seems to hold files of two saves, or "". It is still complete: a user may have edited one."""
        if self.number is None and (
            reason := overwrites.apart_from_optimizer(self.runs, self.listing, self.reader.facts)
        ):
            return reason
        return "" if len(self.files) < 2 else overwrites.mixed(self._facts().peers, self.files)

    @property
    def has_optimizer(self) -> bool:
        return self._facts().has_optimizer

    @property
    def named_best(self) -> tuple[str, ...]:
        """The base names of the files or directories that the trainer's own state in this step names as best."""
        named = self.metadata.get(BEST)
        return tuple(name for name in named if type(name) is str) if isinstance(named, list | tuple) else ()

    @property
    def loader_path(self) -> Path:
        """The path that the framework's own loader takes, from runs/. It starts with ".." if it leads to models/."""
        path, needed = self.own_path, [pointers.BY_NAME[name] for name in self.pointer_files]
        if all(self._pointer_tag(pointer) == pointer.tag(path[-1:]) for pointer in needed):
            return path[:-1] if needed else path
        return ("..", "models", *self.model.split("/"), self.name, loader_paths.RESUME)

    @property
    def pointer_files(self) -> dict[str, bytes]:
        """For a loader that takes the parent of `own_path`: the pointer files that it reads, naming this step."""
        if all(isinstance(entry, File) for _, entry in self.listing.entries):
            return {}
        path = self.collected.base if self._is_directory() else self.own_path
        return loader_paths.pointers_to(self.runs, path) if path[:-1] == self.listing.directory else {}

    @property
    def own_path(self) -> Path:
        """The file, prefix or directory below runs/ that stands for the step."""
        if self.home:
            return self.home
        if not loader_paths.CONFIGS.isdisjoint(name for name, _ in self.listing.shared):
            return self.listing.directory
        if self._is_directory() and self.pointer_files:
            return self.collected.base
        path = next(iter(self.files)) if self._is_one_whole_file() and not self._is_directory() else self._facts().path
        return (*self.collected.base, *filter(None, path.split("/")))

    def arrays(self, group: str = MODEL) -> dict[str, Array]:
        """The tensors of a group, by name."""
        groups = self.grouping.groups
        if group not in groups:
            instead = f"its groups are {', '.join(map(repr, groups))}" if groups else "it has no tensors"
            raise NotFound(f"{self.model}/{self.name} has no group {group!r}: {instead}")
        return {name: self.array(tensor) for name, tensor in groups[group].tensors.items()}

    def array(self, tensor: Tensor) -> Array:
        return bind(tensor, self.open_file)

    @functools.cached_property
    def open_file(self) -> Callable[[str], Source]:
        """Opens one of `files`. Whoever keeps this does not keep the step's tensors."""
        contents, files = self.reader.contents, self.files
        return lambda name: contents.open(files[name].content)

    def finder(self) -> Callable[[], "Step"]:
        """Gives this step again. It holds no tensors, so that Reader's limits on memory apply to them."""
        if self.damaged:  # Reader has not kept them
            return lambda: self
        return functools.partial(Step, self.reader, self.runs, self.model, self.listing, self.collected)

    def _cut_short(self) -> list[str]:
        cut = functools.partial(reindexing.is_cut_short, self.reader.contents)
        return [f"{name} is cut short" for name, file in self.files.items() if cut(file.content)]

    def _is_directory(self) -> bool:
        return self.collected.base != self.listing.directory

    def _is_one_whole_file(self) -> bool:
        if len(self.files) != 1 or self.listing.by_trainer:
            return False
        ((name, file),) = self.files.items()
        alone = (
            name.endswith(_SELF_CONTAINED) and file_names.save_name(name) == name and not file_names.keras_index(name)
        )
        is_piece = self._is_directory() and world_sizes.may_be_piece(name)
        return alone and not is_piece and bool(file.content.format) and not file.content.truncated

    def _members(self, damage: list[str]) -> dict[str, Member]:
        contents = self.reader.contents

        def layout(name: str, content: Content) -> Layout:
            if name in self.collected.cut:
                return Layout(content.format, problem="is cut short", truncated=True)
            try:
                return contents.layout(content)
            except (Damaged, Archived) as error:
                what = "is archived" if isinstance(error, Archived) else "has changed" if content.key else "is damaged"
                damage.append(f"{name} {what} in the store")
                return Layout(content.format, problem=str(error))

        formats = {name: file.content.format for name, file in self.files.items()}
        if unread := [name for name, file in self.files.items() if reindexing.needs_parsing(name, file.content)]:
            with ThreadPoolExecutor(_PARSERS) as pool:
                formats.update(pool.map(lambda name: (name, layout(name, self.files[name].content).format), unread))
        return {
            name: Member(
                formats[name],
                file.content.size,
                functools.partial(layout, name, file.content),
                functools.partial(contents.open, file.content),
            )
            for name, file in self.files.items()
        }

    def _group(self) -> Grouping:
        damage: list[str] = []
        try:
            grouping = group_tensors(self._members(damage))
        except (Damaged, FormatError) as error:
            grouping = Grouping({}, (), {}, {".": str(error)}, ())
            damage.append("its files cannot be read")
        if damage:
            raise _PartlyDamaged(replace(grouping, incomplete=(*dict.fromkeys(damage), *grouping.incomplete)))
        return grouping

    def _facts(self) -> _Facts:
        key = self.collected.digest, self.listing.by_trainer, self._is_directory(), self._is_iteration()
        try:
            return self.reader.facts.get(key, self._find_facts, _size)
        except _PartlyDamaged as partly:
            self.damaged = True
            facts: _Facts = partly.result
            return facts

    def _is_iteration(self) -> bool:
        return self._is_directory() and bool(world_sizes.MEGATRON_DIRECTORY.fullmatch(self.collected.base[-1]))

    def _find_facts(self) -> _Facts:
        grouping, members = self.grouping, self._members([])
        try:
            progress, unmarked, problems = end_markers.trainer_state(members, self.listing.by_trainer)
        except Damaged:
            progress, unmarked, problems, self.damaged = {}, [f"{TRAINER_STATE} is damaged in the store"], {}, True
        if self._is_directory():
            census = world_sizes.take(members, self._is_iteration())
            path = loader_paths.in_directory(grouping, self.files)
        else:
            census, path = world_sizes.Census(), loader_paths.among_files(grouping, self.collected.top, self.files)
        facts = _Facts(
            incomplete=(*grouping.incomplete, *unmarked, *census.missing),
            metadata={**grouping.metadata, **progress},
            path=path,
            problems=problems,
            has_optimizer=optimizers.is_optimizer(*grouping.groups, *(each.path for each in grouping.checkpoints)),
            census=census,
            peers=overwrites.find_peers(grouping),
        )
        if self.damaged:
            raise _PartlyDamaged(facts)
        return facts

    def _behind_pointer(self, census: world_sizes.Census) -> list[str]:
        """Where its own files cannot tell that a step is whole, the pointer file that is written after them does."""
        if census.is_whole or not self._is_directory() or TRAINER_STATE in self.files:
            return []
        pointer = census.pointer or pointers.MEGATRON
        tag = self._pointer_tag(pointer)
        if self.damaged:  # by the pointer file, since any other damage is a reason of its own
            return [f"the file {pointer.name} is damaged in the store"]
        return end_markers.behind_pointer(census, self.number, pointer, tag)

    def _pointer_tag(self, pointer: Pointer) -> str | None:
        """What the pointer file beside the step names, if there is one."""
        file = follow(self.runs, (*self.listing.directory, pointer.name))
        if not isinstance(file, File):
            return None
        content, contents = file.content, self.reader.contents
        try:
            return self.reader.facts.get(
                (pointer.name, content.id),
                lambda: pointer.named(bytes(contents.open(content).read(0, pointers.MAX_BYTES))),
                _size,
            )
        except Damaged:
            self.damaged = True
            return ""


def _size(facts: object) -> int:
    return 600 + 4 * len(repr(facts))


def _files_size(found: StepFiles) -> int:
    return 800 + 150 * len(found.files)


def _grouping_size(grouping: Grouping) -> int:
    tensors = sum(
        100 + 200 * (1 + len(it.parts)) for group in grouping.groups.values() for it in group.tensors.values()
    )
    return 2000 + tensors + 4 * len(repr(grouping.metadata))
