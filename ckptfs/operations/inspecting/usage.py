"""Works out how much space each step and model takes. It reads the lists of chunks, never the chunks themselves."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ckptfs.operations.view import View
from ckptfs.store.chunk_table import ChunkTable, needed_keys
from ckptfs.store.hidden_objects import hidden_objects
from ckptfs.store.log.entries import File, Path, find, is_external, walk
from ckptfs.store.log.state import contents_of
from ckptfs.store.store import Store
from ckptfs.system.threads import map_ahead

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


class _Needs:
    """Gives each stored chunk and external object a row number, so that facts about them fit in compact arrays."""

    def __init__(self, store: Store, external: dict[bytes, int]) -> None:
        self._store = store
        self._chunks = ChunkTable(store.log.index)
        self._chunks.packs = self._chunks.packs[:0].copy()  # frees a fifth of the table, which is not used here
        self._external = {name: row for row, name in enumerate(external, len(self._chunks.lengths))}
        self._external_sizes = np.fromiter(external.values(), np.int64)
        self.count = len(self._chunks.lengths) + len(external)

    def of(self, file: File) -> _Rows:
        """Return the rows of the chunks and objects that the collector would keep for a file."""
        contents = contents_of(file)
        rows = self._chunks.kept(np.concatenate([needed_keys(self._store, each) for each in contents]))
        external = [self._external[each.id] for each in contents if each.key]
        return np.append(rows, external) if external else rows

    def lengths(self, rows: _Rows) -> NDArray[np.int64]:
        packed = self._chunks.lengths
        found, is_packed = np.empty(len(rows), np.int64), rows < len(packed)
        found[is_packed] = packed[rows[is_packed]]
        found[~is_packed] = self._external_sizes[rows[~is_packed] - len(packed)]
        return found


class _Owners:
    """Tracks which owner (a step or a model) needs each row, and whether several do."""

    def __init__(self, needs: _Needs, owners: int) -> None:
        self._needs = needs
        self._totals: list[list[int]] = []
        # The last owner's number from 1 on, negated if there were others. 0 for nobody.
        self.last = np.zeros(needs.count, np.min_scalar_type(-owners - 1))
        self._frees = np.zeros(owners + 1, np.int64)

    def begin(self) -> None:
        """Start the next owner. Later calls of `add` count towards it."""
        self._totals.append([0, 0])

    def add(self, size: int, rows: _Rows) -> None:
        owner = len(self._totals)
        rows = rows[abs(self.last[rows]) != owner]
        before, lengths = self.last[rows], self._needs.lengths(rows)
        self.last[rows] = np.where(before, -owner, owner)
        np.subtract.at(self._frees, before[before > 0], lengths[before > 0])
        self._frees[owner] += lengths[before == 0].sum()
        self._totals[-1][0] += size
        self._totals[-1][1] += int(lengths.sum())

    def uses(self) -> Iterator[Space]:
        """Return the space of each owner, in the order in which they were begun."""
        frees = self._frees[1:].tolist()
        return (Space(size, stored, own) for (size, stored), own in zip(self._totals, frees, strict=True))


def usage(view: View) -> Usage:
    store = view.store
    unclaimed = {path: entry for path, entry in walk(view.runs) if isinstance(entry, File)}
    retired = [each.file for each in store.log.state.history]
    total = sum(file.content.size for file in unclaimed.values())
    external = sum(file.content.size for file in unclaimed.values() if is_external(file))
    hidden = sum(mark.file.content.size for mark in hidden_objects(store, store.log.state))
    contents = (each for file in (*unclaimed.values(), *retired) for each in contents_of(file))
    needs = _Needs(store, {each.id: each.size for each in contents if each.key})

    def claim(paths: Iterable[Path]) -> list[File]:
        tops = ((path, find(view.runs, path)) for path in paths)
        below = (each for path, entry in tops if entry for each, _ in walk(entry, path))
        return [unclaimed.pop(path) for path in below if path in unclaimed]

    steps = {model: view.models.steps(view.runs, model) for model in view.models.names(view.runs)}
    # The last of each is the files of no step.
    owners = [*([claim(step.paths) for step in each] for each in steps.values()), [list(unclaimed.values())]]
    by_step, by_model = _Owners(needs, sum(map(len, owners))), _Owners(needs, len(owners))
    # Long lists of chunks have to be fetched, so several are read in parallel.
    files = itertools.chain(*itertools.chain(*owners), retired)
    needed, current, history = map_ahead(needs.of, files, lambda file: file.content.indirect), 0, 0
    for model in owners:
        by_model.begin()
        for of_step in model:
            by_step.begin()
            for file, rows in zip(of_step, needed, strict=False):
                current += int(needs.lengths(rows[by_step.last[rows] == 0]).sum())
                by_step.add(file.content.size, rows)
                by_model.add(file.content.size, rows)
    for rows in needed:
        history += int(needs.lengths(rows[by_step.last[rows] == 0]).sum())
        by_step.last[rows] = -1
    of_steps, of_models = by_step.uses(), by_model.uses()
    return Usage(
        steps={model: {step.name: next(of_steps) for step in each} for model, each in steps.items()},
        models={model: next(of_models) for model in steps},
        other=next(of_models),
        size=total,
        stored=sum(store.log.index.pack_sizes().values()) + external + hidden,
        current=current,
        history=history,
        external=external,
        hidden=hidden,
    )
