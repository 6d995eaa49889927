"""Works out how much space each step and model takes. It reads the lists of chunks, never the chunks themselves."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ckptfs.operations.view import View
from ckptfs.store.hidden_objects import hidden_objects
from ckptfs.store.log.chunk_index import Location
from ckptfs.store.log.entries import File, Path, find, is_external, walk
from ckptfs.store.log.state import contents_of
from ckptfs.store.store import Store

_NOBODY = -1
_BATCH = 16
_REMEMBERED = 1 << 14  # chunks: frozen layers come again in every step

_Rows = NDArray[np.intp]


@dataclass(frozen=True)
class Space:
    """The space that a step or a model takes, in bytes."""

    size: int  # of its files, as they read
    stored: int  # of the chunks that it needs, with the bases of its deltas
    frees: int  # of those that no other file needs


@dataclass(frozen=True)
class Usage:
    steps: dict[str, dict[str, Space]]  # by model and step
    models: dict[str, Space]
    other: Space  # the files of no step
    size: int
    stored: int  # all packs and external objects
    current: int  # what the files in runs/ need of that
    history: int  # what only replaced and deleted files need
    external: int  # the part of `current` that is external objects
    hidden: int  # the external objects that were deleted, replaced or imported


class _ChunkTable:
    """Gives each stored chunk and external object a row number, so that facts about them fit in compact arrays."""

    def __init__(self, store: Store, external: dict[bytes, int]) -> None:
        self._store = store
        self._packs = {name: number for number, name in enumerate(store.log.index.pack_sizes())}
        chunks = ((self._key(each), each.length) for each in store.log.index.locations())
        table = np.fromiter(chunks, [("key", "i8"), ("length", "i8")])
        table.sort(order="key")
        self._keys = table["key"].copy()
        self._external = {name: row for row, name in enumerate(external, len(table))}
        self._kept = functools.lru_cache(_REMEMBERED)(self._find_kept)
        self.lengths = np.append(table["length"], np.fromiter(external.values(), "i8"))

    def of(self, file: File) -> _Rows:
        """Return the rows of the chunks and objects that the collector would keep for a file."""
        contents = list(contents_of(file))
        keys = {key for each in contents for digest in self._store.digests(each) for key in self._kept(digest)}
        rows = self._keys.searchsorted(np.fromiter((key for key in keys if key >= 0), "i8"))
        external = [self._external[each.id] for each in contents if each.key]
        return np.append(rows, external) if external else rows

    def _find_kept(self, digest: bytes, whole: bool = False) -> tuple[int, ...]:
        copy = self._store.log.index.sound(digest, whole)
        return (self._key(copy), *(self._find_kept(copy.base, whole=True) if copy.base else ())) if copy else ()

    def _key(self, copy: Location) -> int:
        """Return a sortable key for a chunk's location. It is negative for a pack committed after the count began."""
        return self._packs.get(copy.pack, -1) << 32 | copy.offset


class _Owners:
    """Tracks which owner (a step or a model) needs each row, and whether several do."""

    def __init__(self, lengths: NDArray[np.int64]) -> None:
        self._lengths = lengths
        self._totals: list[list[int]] = []
        self.last = np.full(len(lengths), _NOBODY, np.int32)
        self._shared = np.zeros(len(lengths), bool)

    def begin(self) -> None:
        """Start the next owner. Later calls of `add` count towards it."""
        self._totals.append([0, 0])

    def add(self, size: int, rows: _Rows) -> None:
        owner = len(self._totals) - 1
        rows = rows[self.last[rows] != owner]
        self._shared[rows] = self.last[rows] != _NOBODY
        self.last[rows] = owner
        self._totals[owner][0] += size
        self._totals[owner][1] += int(self._lengths[rows].sum())

    def uses(self) -> Iterator[Space]:
        """Return the space of each owner, in the order in which they were begun."""
        frees, alone = np.zeros(len(self._totals), np.int64), (self.last != _NOBODY) & ~self._shared
        np.add.at(frees, self.last[alone], self._lengths[alone])
        return (Space(size, stored, int(own)) for (size, stored), own in zip(self._totals, frees, strict=True))


def usage(view: View) -> Usage:
    store = view.store
    unclaimed = {path: entry for path, entry in walk(view.runs) if isinstance(entry, File)}
    retired = [each.file for each in store.log.state.history]
    total = sum(file.content.size for file in unclaimed.values())
    external = sum(file.content.size for file in unclaimed.values() if is_external(file))
    hidden = sum(mark.file.content.size for mark in hidden_objects(store, store.log.state))
    contents = (each for file in (*unclaimed.values(), *retired) for each in contents_of(file))
    table = _ChunkTable(store, {each.id: each.size for each in contents if each.key})
    by_step, by_model = _Owners(table.lengths), _Owners(table.lengths)

    def claim(paths: Iterable[Path]) -> list[File]:
        tops = ((path, find(view.runs, path)) for path in paths)
        below = (each for path, entry in tops if entry for each, _ in walk(entry, path))
        return [unclaimed.pop(path) for path in below if path in unclaimed]

    steps = {model: view.models.steps(view.runs, model) for model in view.models.names(view.runs)}
    # The last of each is the files of no step.
    owners = [*([claim(step.paths) for step in each] for each in steps.values()), [list(unclaimed.values())]]
    needed = _rows(table, itertools.chain(*itertools.chain(*owners), retired))
    for model in owners:
        by_model.begin()
        for files in model:
            by_step.begin()
            for file, rows in zip(files, needed, strict=False):
                by_step.add(file.content.size, rows)
                by_model.add(file.content.size, rows)
    current, earlier = by_step.last != _NOBODY, np.zeros(len(table.lengths), bool)
    for rows in needed:
        earlier[rows] = True
    of_steps, of_models = by_step.uses(), by_model.uses()
    return Usage(
        steps={model: {step.name: next(of_steps) for step in each} for model, each in steps.items()},
        models={model: next(of_models) for model in steps},
        other=next(of_models),
        size=total,
        stored=sum(store.log.index.pack_sizes().values()) + external + hidden,
        current=int(table.lengths[current].sum()),
        history=int(table.lengths[earlier & ~current].sum()),
        external=external,
        hidden=hidden,
    )


def _rows(table: _ChunkTable, files: Iterator[File]) -> Iterator[_Rows]:
    """Yield the rows of each file. Long lists of chunks have to be fetched, so several are read in parallel."""
    with ThreadPoolExecutor(8) as pool:
        while batch := list(itertools.islice(files, _BATCH)):
            yield from (pool.map if any(file.content.indirect for file in batch) else map)(table.of, batch)
