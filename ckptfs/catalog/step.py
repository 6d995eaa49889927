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
from ckptfs.catalog import end_markers, file_names, matorage_layers, name_metrics, reindexing
from ckptfs.catalog.groups import LAYERS, Grouping, group_tensors
from ckptfs.catalog.members import StepFiles, collect, follow
from ckptfs.catalog.nodes import Contents
from ckptfs.catalog.not_finite import weights_not_finite
from ckptfs.catalog.scanning import DIRECTORY_MARKERS, LATEST, POINTERS, TRAINER_STATE, Listing, Scan
from ckptfs.errors import Damaged, FormatError, NotFound
from ckptfs.store.backends.interface import Archived
from ckptfs.store.log.entries import Content, Directory, File, Path, find, version_of
from ckptfs.system.memo import Memo

# Beside one of these, the loader takes the directory and not the file of weights.
_LOADED_BY_DIRECTORY = {"config.json", "adapter_config.json", TRAINER_STATE, *DIRECTORY_MARKERS}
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
                targets = tuple(version_of(follow(self.runs, link)) for link in found.links)
                found = self.reader.listings.get((self.listing, targets), gather, _files_size)
            self._collected = found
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
        if not self._is_one_whole_file():
            reasons += self._facts().incomplete
        return (reasons or self._cut_short()) + self._behind_pointer()

    @property
    def complete(self) -> bool:
        return not self._cut_short() and not self.incomplete

    @property
    def is_marked(self) -> bool:
        """Whether a writer's own marker or world size vouches for the whole step, and not only for a part of it."""
        return self.listing.by_trainer or end_markers.is_marked(self.files)

    @property
    def mixed(self) -> str:
        """Why the step seems to hold files of two saves, or "". It is still complete: a user may have edited one."""
        return ""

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
        """The path below runs/ that the framework's own loader takes."""
        if self.home:
            return self.home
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
        return alone and bool(file.content.format) and not file.content.truncated

    def _members(self, damage: list[str]) -> dict[str, Member]:
        contents = self.reader.contents

        def layout(name: str, content: Content) -> Layout:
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
        key = self.collected.digest, self.listing.by_trainer, self._is_directory()
        try:
            return self.reader.facts.get(key, self._find_facts, _size)
        except _PartlyDamaged as partly:
            self.damaged = True
            facts: _Facts = partly.result
            return facts

    def _find_facts(self) -> _Facts:
        grouping = self.grouping
        try:
            progress, unmarked, problems = end_markers.trainer_state(self._members([]), self.listing.by_trainer)
        except Damaged:
            progress, unmarked, problems, self.damaged = {}, [f"{TRAINER_STATE} is damaged in the store"], {}, True
        facts = _Facts(
            (*grouping.incomplete, *unmarked),
            {**grouping.metadata, **progress},
            self._find_path(),
            problems,
            optimizers.is_optimizer(*grouping.groups, *(each.path for each in grouping.checkpoints)),
        )
        if self.damaged:
            raise _PartlyDamaged(facts)
        return facts

    def _find_path(self) -> str:
        grouping = self.grouping
        paths = [checkpoint.path for checkpoint in grouping.checkpoints]
        if self._is_directory():
            by_directory = not _LOADED_BY_DIRECTORY.isdisjoint(self.files) or any(
                map(end_markers.is_ranked, self.files)
            )
            return paths[0] if len(paths) == 1 and not by_directory else ""
        path = grouping.model.checkpoint.path if grouping.model else paths[0] if paths else self.collected.top[0]
        return path.partition("/")[0]

    def _behind_pointer(self) -> list[str]:
        """DeepSpeed and Megatron name the last whole step in a file beside the steps."""
        if self.number is None or not self._is_directory():
            return []
        deepspeed = any(end_markers.is_deepspeed(name) for name in self.collected.top)
        pointer = LATEST if deepspeed else POINTERS[1]
        file = find(self.runs, (*self.listing.directory, pointer))
        if not isinstance(file, File):
            return end_markers.behind_pointer(self.number, pointer, None) if deepspeed else []
        content, contents = file.content, self.reader.contents
        try:
            text = self.reader.facts.get(
                content.id, lambda: bytes(contents.open(content).read(0, end_markers.POINTER_BYTES)), lambda _: 600
            )
        except Damaged:
            self.damaged = True
            return [f"the file {pointer} is damaged in the store"]
        return end_markers.behind_pointer(self.number, pointer, text)


def _size(facts: object) -> int:
    return 600 + 4 * len(repr(facts))


def _files_size(found: StepFiles) -> int:
    return 800 + 150 * len(found.files)


def _grouping_size(grouping: Grouping) -> int:
    tensors = sum(
        100 + 200 * (1 + len(it.parts)) for group in grouping.groups.values() for it in group.tensors.values()
    )
    return 2000 + tensors + 4 * len(repr(grouping.metadata))
