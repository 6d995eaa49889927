"""The file of an embedding table, laid out so that a save stores little more than the rows that changed.

Rows that change at random touch every chunk of a table that is kept in order of key, and a delta against one base grows
with each save. So the file is a log. Its tensors are cut into segments; those of the step before are repeated as they
were, which makes them the same chunks, and changed rows go into new ones. `rows.live` says which rows count. Each save
also moves the live rows out of the emptiest segments, a few times as many as changed, which bounds the dead rows.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from ckptfs.adapters.dtypes import dtype_name, itemsize, number_width
from ckptfs.adapters.layout import Array, Layout, Source, Span
from ckptfs.adapters.sources import Concat
from ckptfs.api.state.tensor_fetch import StoredTensor, TensorFetch, raw_bytes
from ckptfs.api.state.tensors import borrow
from ckptfs.api.steps import file_layout
from ckptfs.errors import UsageError
from ckptfs.writing.saver import NewFile

KEYS, ROWS, SEGMENTS, LIVE = "keys", "rows", "segments", ".live"

_SEGMENTS = 128  # in a new table: one must be well under the 1% that may be moved for 0.5% of changes
_SMALLEST_SEGMENT_BYTES = 16 << 10
_MOVED_PER_DEAD = 2
_TOLERATED_DEAD = 0.2  # for each live row


class Column(NamedTuple):
    keys: NDArray[Any]
    rows: NDArray[Any]


@dataclass(frozen=True)
class _RowBlock:
    held: NDArray[np.intp]  # for each row, its place among all keys, or -1 if it is dead
    start: int = -1  # its first row in the earlier file, if it is from there

    @functools.cached_property
    def live(self) -> int:
        return int((self.held >= 0).sum())


def find(ordered: NDArray[Any], keys: NDArray[Any]) -> NDArray[np.intp]:
    """The place of each key in `ordered`, or -1."""
    if not len(ordered):
        return np.full(len(keys), -1)
    places = np.searchsorted(ordered, keys).clip(max=len(ordered) - 1)
    return np.where(ordered[places] == keys, places, -1)


def file(
    path: str,
    columns: Mapping[str, Column],
    earlier: Mapping[str, StoredTensor],
    fetch: TensorFetch,
    about: Mapping[str, Any],
) -> NewFile:
    """`earlier` has the tensors of the table's file in another step, if there is one."""
    keys, places = _align(columns, path)
    values = {KEYS: keys, **{name: column.rows for name, column in columns.items()}}
    places[KEYS] = np.arange(len(keys))
    row_bytes = sum(_row_bytes(each) for each in values.values())
    size = max(len(keys) // _SEGMENTS, _SMALLEST_SEGMENT_BYTES // row_bytes, 1)

    def take(name: str, held: NDArray[np.intp]) -> NDArray[Any]:
        """A slot that lacks a key has zeros for it."""
        at = places[name][held]
        taken = np.zeros((len(at), *values[name].shape[1:]), values[name].dtype.newbyteorder("<"))
        taken[at >= 0] = values[name][at[at >= 0]]
        return taken

    segments = _unchanged(keys, values, earlier, take, fetch) if _is_like(earlier, values) else []
    segments = _cleaned(segments, earlier, len(keys), size, fetch) if segments else []
    kept = np.zeros(len(keys) + 1, bool)
    for segment in segments:
        kept[segment.held] = True
    fresh = np.flatnonzero(~kept[:-1])
    segments += [_RowBlock(fresh[start : start + size]) for start in range(0, len(fresh), size)]

    def open_segment(name: str, segment: _RowBlock) -> Source:
        if segment.start < 0:
            return borrow(name, take(name, segment.held)).open()
        return earlier[name].rows(segment.start, segment.start + len(segment.held)).array.open()

    def column(name: str) -> Array:
        row = _row_bytes(values[name])
        source = Concat((len(it.held) * row, functools.partial(open_segment, name, it)) for it in segments)
        return Array(name, dtype_name(values[name].dtype), (len(held), *values[name].shape[1:]), lambda: source)

    held = np.concatenate([np.empty(0, np.intp), *(segment.held for segment in segments)])
    ends = np.cumsum([len(segment.held) for segment in segments], dtype=np.int64)
    masks = [borrow(name + LIVE, (held >= 0) & (places[name][held] >= 0)) for name in columns]
    written = file_layout.safetensors_file([*map(column, values), *masks, borrow(SEGMENTS, ends)], about)
    assert written.layout
    return replace(written, layout=_cut_at_segments(written.layout, set(values), ends.tolist()))


def _align(columns: Mapping[str, Column], path: str) -> tuple[NDArray[Any], dict[str, NDArray[np.intp]]]:
    """All keys in order, and where each column has each of them."""
    merged = np.sort(np.concatenate([column.keys for column in columns.values()]))
    keys = merged[np.concatenate([[True], merged[1:] != merged[:-1]])[: len(merged)]]
    places = {}
    for name, column in columns.items():
        order = np.argsort(column.keys)
        places[name] = np.full(len(keys), -1)
        places[name][np.searchsorted(keys, column.keys[order])] = order
        if (places[name] >= 0).sum() < len(column.keys):
            raise UsageError(f"cannot save {f'{path}.{name}'!r}: it has a key twice")
    return keys, places


def _is_like(earlier: Mapping[str, StoredTensor], values: Mapping[str, NDArray[Any]]) -> bool:
    ours = {name: (dtype_name(each.dtype), each.shape[1:]) for name, each in values.items()}
    theirs = {name: (it.dtype, it.shape[1:]) for name, it in earlier.items() if not name.endswith(LIVE)}
    return bool(theirs.pop(SEGMENTS, None)) and ours == theirs and ROWS + LIVE in earlier


def _unchanged(
    keys: NDArray[Any],
    values: Mapping[str, NDArray[Any]],
    earlier: Mapping[str, StoredTensor],
    take: Callable[[str, NDArray[np.intp]], NDArray[Any]],
    fetch: TensorFetch,
) -> list[_RowBlock]:
    """The earlier segments, in which a row is live if it was, and is still the same in every column."""
    held = np.where(_was_live(earlier, fetch), find(keys, fetch.now(earlier[KEYS])), -1)
    bounds = list(itertools.pairwise([0, *fetch.now(earlier[SEGMENTS]).tolist()]))

    def compare(name: str, own: NDArray[np.intp], block: NDArray[Any]) -> None:
        at = np.flatnonzero(own >= 0)
        if block.size and len(at):
            differs = raw_bytes(block[at]) != raw_bytes(take(name, own[at]))
            own[at[differs.reshape(len(at), -1).any(axis=1)]] = -1
            if name == ROWS and not np.isfinite(block[own < 0]).all():
                own[:] = -1  # a dead row with a NaN would mark a sound step as diverged

    for name in values.keys() - {KEYS}:
        for start, stop in bounds:
            fetch.then(earlier[name].rows(start, stop), functools.partial(compare, name, held[start:stop]))
    fetch.run()
    return [_RowBlock(held[start:stop], start) for start, stop in bounds]


def _was_live(earlier: Mapping[str, StoredTensor], fetch: TensorFetch) -> NDArray[np.bool_]:
    masks = (fetch.now(mask) for name, mask in earlier.items() if name.endswith(LIVE))
    return functools.reduce(np.logical_or, masks)


def _cleaned(
    segments: list[_RowBlock], earlier: Mapping[str, StoredTensor], count: int, size: int, fetch: TensorFetch
) -> list[_RowBlock]:
    """The segments that are worth repeating."""
    died = int(_was_live(earlier, fetch).sum()) - sum(segment.live for segment in segments)
    if 2 * len(segments[-1].held) < size and sum(segment.live for segment in segments) < count:
        segments = segments[:-1]  # or each small change would leave a small segment
    budget, dead = _MOVED_PER_DEAD * died, sum(len(segment.held) - segment.live for segment in segments)
    dropped = set()
    for segment in sorted(segments, key=lambda segment: segment.live / len(segment.held)):
        # Where the changes are too few to pay for any segment, one goes once half of the file is dead.
        if segment.live and (dead <= _TOLERATED_DEAD * count or (segment.live > budget and dead <= count)):
            break
        budget, dead = budget - segment.live, dead - len(segment.held) + segment.live
        dropped.add(segment.start)
    return [segment for segment in segments if segment.start not in dropped]


def _cut_at_segments(layout: Layout, names: set[str], ends: list[int]) -> Layout:
    spans = [span for span in layout.spans if span.key not in names]
    for tensor in (tensor for tensor in layout.tensors if tensor.name in names):
        offset, row = tensor.parts[0].offset, math.prod(tensor.shape[1:]) * itemsize(tensor.dtype)
        spans += [
            Span(offset + start * row, (stop - start) * row, number_width(tensor.dtype), f"{tensor.name}/{number}")
            for number, (start, stop) in enumerate(itertools.pairwise([0, *ends]))
        ]
    return structs.replace(layout, spans=tuple(sorted((it for it in spans if it.length), key=lambda it: it.offset)))


def _row_bytes(values: NDArray[Any]) -> int:
    return math.prod(values.shape[1:]) * values.itemsize
