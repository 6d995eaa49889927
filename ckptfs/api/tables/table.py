"""A dynamic embedding table, with its optimizer's slots."""

import functools
import operator
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptfs.adapters.dtypes import numpy_dtype
from ckptfs.api.state.frameworks import is_a, is_hash_table
from ckptfs.api.state.load_plan import Finish, LoadPlan, missing
from ckptfs.api.state.tensor_fetch import StoredTensor, TensorFetch, raw_bytes
from ckptfs.api.state.tensors import dtype_of, is_kept_as_bytes, torch_bytes
from ckptfs.api.steps.saved_step import SavedTable
from ckptfs.api.tables.row_log import KEYS, LIVE, ROWS, SEGMENTS, Column, find
from ckptfs.api.tensorflow import hash_tables
from ckptfs.errors import NotFound, UsageError

# Rows that lie within this much of each other are read together: in a load, and in a look-up.
_LOAD_BYTES, _LOOK_UP_BYTES = 32 << 20, 64 << 10
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Table:
    """Rows by 64-bit key. `rows` and each slot is a hash table, or a pair of arrays: keys, and a row for each.

    A load replaces what each holds with the keys for which `key % workers == worker`. A pair is replaced in `columns`,
    and a Table that was given nothing gets a pair for all that was saved.
    """

    def __init__(self, rows: Any = None, *, worker: int = 0, workers: int = 1, **slots: Any) -> None:
        if not (all(isinstance(each, int | np.integer) for each in (worker, workers)) and 0 <= worker < workers):
            raise UsageError(f"worker must be one of 0 to workers - 1, not {worker!r} of {workers!r}")
        self.worker, self.workers = int(worker), int(workers)
        self.columns: dict[str, Any] = slots if rows is None else {ROWS: rows, **slots}
        for name, column in self.columns.items():
            if name in (KEYS, SEGMENTS) or not name.isidentifier():
                raise UsageError(f"a slot cannot be called {name!r}")
            if not (is_hash_table(column) or (isinstance(column, tuple) and len(column) == 2)):
                raise UsageError(f"{name!r} of a Table must be a hash table or a pair (keys, rows)")


def export(table: Table, path: str, copy: bool) -> dict[str, Column]:
    if ROWS not in table.columns:
        raise UsageError(f"cannot save {path!r}: the Table has no rows")
    columns = {}
    for name, column in table.columns.items():
        keys, rows = hash_tables.export(column) if is_hash_table(column) else (_array(it, copy) for it in column)
        where = f"cannot save {f'{path}.{name}'!r}"
        is_numeric = rows.dtype.kind not in "OSUMm" and not is_kept_as_bytes(rows.dtype.name)
        if keys.dtype.kind not in "iu" or keys.ndim != 1 or rows.shape[:1] != keys.shape or not is_numeric:
            raise UsageError(f"{where}: it must have integer keys, and a row of numbers for each")
        keys = keys.astype(np.uint64 if keys.dtype.name == "uint64" else np.int64, copy=False)
        if table.workers > 1 and not (own := _is_own(table, keys)).all():
            raise UsageError(f"{where}: the key {keys[~own][0]} is not worker {table.worker}'s of {table.workers}")
        columns[name] = Column(keys, rows)
    if len({column.keys.dtype for column in columns.values()}) > 1:
        raise UsageError(f"cannot save {path!r}: some of its keys are signed and some are not")
    return columns


def fingerprint(table: Table, path: str) -> tuple[int, ...] | None:
    """Equal for tables of the same entries in any order. None for a table that has none."""
    sums = []
    for _, (keys, rows) in sorted(export(table, path, copy=False).items()) if ROWS in table.columns else ():
        if len(keys):
            data = raw_bytes(np.ascontiguousarray(rows)).reshape(len(keys), -1)
            words = data if data.shape[1] % 4 else data.view(np.uint32)
            mixed = (words.sum(axis=1, dtype=np.uint64) * _ODD + keys.view(np.uint64) + np.uint64(1)) * _ODD
            sums.append(int(((mixed ^ mixed >> np.uint64(32)) * _ODD).sum()))
    return tuple(sums) or None


def _array(values: Any, copy: bool) -> NDArray[Any]:
    if is_a(values, "torch", "Tensor"):
        values = torch_bytes(values).cpu().numpy().view(numpy_dtype(dtype_of(values))).reshape(values.shape)
    return np.array(values) if copy else np.asarray(values)


@dataclass(frozen=True)
class _StoredColumn:
    """One column in one file."""

    keys: StoredTensor
    rows: StoredTensor
    live: StoredTensor | None = None

    def entries(self, fetch: TensorFetch) -> tuple[NDArray[Any], NDArray[np.intp]]:
        """Its keys, and the position of each one's row."""
        keys = fetch.now(self.keys)
        at = np.flatnonzero(fetch.now(self.live)) if self.live else np.arange(len(keys))
        return keys[at], at


def restore(table: Table, saved: Any, path: str, loading: LoadPlan) -> Finish:
    stored = _columns(saved, path)
    if lacking := [f"{path}.{name}" for name in table.columns if name not in stored]:
        raise missing(lacking)
    loaded = {}
    for name in table.columns or stored:
        entries = [part.entries(loading.fetch) for part in stored[name]]
        owned = [_is_own(table, keys) for keys, _ in entries]
        keys = np.concatenate([keys[own] for (keys, _), own in zip(entries, owned, strict=True)])
        rows_read = _empty_rows(stored[name][0], len(keys))
        if is_hash_table(table.columns.get(name)):
            kind = rows_read.dtype.name, rows_read.shape[1:]
            hash_tables.check_fit(table.columns[name], keys, kind, f"{path}.{name}")
        done = 0
        for part, (_, at), own in zip(stored[name], entries, owned, strict=True):
            places = done + np.arange(own.sum())
            _gather(part.rows, at[own], rows_read, places, loading.fetch, _LOAD_BYTES)
            done += len(places)
        loaded[name] = Column(keys, rows_read)

    def finish() -> Table:
        for name, (keys, rows) in loaded.items():
            if is_hash_table(table.columns.get(name)):
                hash_tables.replace(table.columns[name], keys, rows)
            else:
                order = np.argsort(keys)
                table.columns[name] = keys[order], rows[order]
        return table

    return finish


def look_up(saved: Any, path: str, slot: str, wanted: Any, fetch: TensorFetch) -> NDArray[Any]:
    """The rows of some keys. It reads all keys, and only the chunks that hold these rows."""
    stored = _columns(saved, path)
    if slot not in stored:
        raise missing([f"{path}.{slot}"])
    given = np.asarray(wanted)
    if given.dtype.kind == "f":  # as NumPy makes of Python integers on both sides of 2**63
        with suppress(TypeError, OverflowError):
            given = np.vectorize(operator.index, otypes=[np.uint64])(np.array(wanted, object))
    keys = given.reshape(-1).astype(stored[slot][0].keys.dtype)
    if given.size and (given.dtype.kind not in "iu" or keys.tolist() != given.reshape(-1).tolist()):
        raise UsageError(f"the keys of {path!r} are {keys.dtype.name}, and those that were asked for are not")
    distinct, inverse = np.unique(keys, return_inverse=True)
    rows, found = _empty_rows(stored[slot][0], len(distinct)), np.zeros(len(distinct), bool)
    for part in stored[slot]:
        held, at = part.entries(fetch)
        place = find(distinct, held)
        found[place[place >= 0]] = True
        _gather(part.rows, at[place >= 0], rows, place[place >= 0], fetch, _LOOK_UP_BYTES)
    if not found.all():
        raise NotFound(f"{path!r} has no key {distinct[~found][0]} ({(~found).sum():,} of those asked for are absent)")
    fetch.run()
    return rows[inverse].reshape(given.shape + rows.shape[1:])


def _is_own(table: Table, keys: NDArray[Any]) -> NDArray[np.bool_]:
    own: NDArray[np.bool_] = keys % keys.dtype.type(table.workers) == table.worker
    return own


def _columns(saved: Any, path: str) -> dict[str, list[_StoredColumn]]:
    if isinstance(saved, SavedTable):
        names = [name.removesuffix(LIVE) for name in saved.parts[0] if name.endswith(LIVE)]
        return {name: [_StoredColumn(it[KEYS], it[name], it[name + LIVE]) for it in saved.parts] for name in names}
    keys, rows = (saved.get(KEYS), saved.get("values")) if isinstance(saved, Mapping) else (None, None)
    if (
        isinstance(keys, StoredTensor)
        and isinstance(rows, StoredTensor)
        and "int" in keys.dtype
        and keys.shape == rows.shape[:1]
    ):
        return {ROWS: [_StoredColumn(keys, rows)]}
    raise UsageError(f"{path!r} is not a table with integer keys in the checkpoint")


def _empty_rows(part: _StoredColumn, count: int) -> NDArray[Any]:
    return np.empty((count, *part.rows.shape[1:]), numpy_dtype(part.rows.dtype))


def _gather(
    rows: StoredTensor, at: NDArray[Any], out: NDArray[Any], places: NDArray[Any], fetch: TensorFetch, span: int
) -> None:
    """Has `fetch` put the rows `at`, which ascend, into `places` of `out`."""
    batch = max(1, span // max(1, out[:1].nbytes))
    edges = np.flatnonzero(np.diff(at // batch)) + 1
    for near, targets in zip(np.split(at, edges), np.split(places, edges), strict=True):
        if len(near):
            block = rows.rows(int(near[0]), int(near[-1]) + 1)
            fetch.then(block, functools.partial(_place, out, targets, near - near[0]))


def _place(out: NDArray[Any], targets: NDArray[Any], sources: NDArray[Any], block: NDArray[Any]) -> None:
    out[targets] = block[sources]
