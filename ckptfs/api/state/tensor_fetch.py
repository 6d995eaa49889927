"""Reads many tensors in one pass: in the order of their files, in parallel, and no bytes but theirs."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckptfs.adapters.arrays import nbytes
from ckptfs.adapters.dtypes import itemsize, numpy_dtype
from ckptfs.adapters.layout import Array, Tensor
from ckptfs.adapters.optimizers import is_optimizer
from ckptfs.adapters.sources import Slice, blocks
from ckptfs.adapters.tensorflow.dense_tables import string_lengths
from ckptfs.catalog.step import Step
from ckptfs.errors import Damaged
from ckptfs.store.backends.interface import Bytes
from ckptfs.store.data.codec import MAX_CHUNK
from ckptfs.store.data.file_reader import FileReader
from ckptfs.store.log.entries import Content
from ckptfs.store.store import Store

_MAX_GAP = 4096  # the headers that a format puts between two tensors
_AHEAD = 32 << 20
_MAX_RUNS_AHEAD = 64


class Extent(NamedTuple):
    content: Content
    offset: int
    length: int
    once: bool  # an optimizer's state is read to resume, and then no more


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A tensor that has not been read."""

    array: Array
    kind: str = "numpy"  # what it is read as: also "torch", "tensorflow", or "scalar" for a NumPy scalar
    extents: tuple[Extent, ...] = ()  # its bytes in order, where files hold them unencoded
    lengths: "StoredTensor | None" = None  # of its strings, where the file has them

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> str:
        return self.array.dtype

    def rows(self, start: int, stop: int) -> "StoredTensor":
        row, whole = math.prod(self.shape[1:]) * itemsize(self.dtype), self.array
        low, high, extents = start * row, stop * row, []
        array = Array(
            whole.name, whole.dtype, (stop - start, *whole.shape[1:]), lambda: Slice(whole.open(), low, high - low)
        )
        position = 0
        for extent in self.extents:
            first, last = max(low - position, 0), min(high - position, extent.length)
            if first < last:
                extents.append(extent._replace(offset=extent.offset + first, length=last - first))
            position += extent.length
        return replace(self, array=array, extents=tuple(extents), lengths=None)


def locate(step: Step, tensor: Tensor, kind: str = "numpy") -> StoredTensor:
    array, extents, done = step.array(tensor), [], 0
    for part in sorted(tensor.parts, key=lambda part: part.start or ()):
        shape, (first, *others) = part.shape or tensor.shape, part.start or (0,)
        is_next_rows = first == done and not any(others) and shape[1:] == tensor.shape[1:]
        is_plain = part.length == math.prod(shape) * itemsize(tensor.dtype)
        if part.encoding or part.strides or part.big_endian or not (is_next_rows and is_plain):
            lengths = string_lengths(tensor)
            return StoredTensor(array, kind, lengths=StoredTensor(step.array(lengths)) if lengths else None)
        once = is_optimizer(part.file, tensor.group, tensor.name)
        extents.append(Extent(step.files[part.file].content, part.offset, part.length, once))
        done += shape[0] if shape else 1
    return StoredTensor(array, kind, tuple(extents) if sum(each.length for each in extents) == nbytes(array) else ())


def raw_bytes(values: NDArray[Any]) -> NDArray[np.uint8]:
    """The memory of a C-contiguous array."""
    return values.reshape(-1).view(np.uint8)


class Job(NamedTuple):
    stored: StoredTensor
    out: NDArray[Any] | None
    deliver: Callable[[NDArray[Any]], object] | None


class TensorFetch:
    """Collects what is wanted. Nothing is read, and so nothing is changed, before `run`."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._jobs: list[Job] = []

    def into(self, stored: StoredTensor, out: NDArray[Any]) -> None:
        """Has `run` read into `out`, which is C-contiguous and has as many bytes as `stored`."""
        self._jobs.append(Job(stored, out, None))

    def then(self, stored: StoredTensor, deliver: Callable[[NDArray[Any]], object]) -> None:
        """Has `run` pass the values to `deliver`, so that only one tensor is held at a time."""
        self._jobs.append(Job(stored, None, deliver))

    def array(self, stored: StoredTensor) -> NDArray[Any]:
        """An array that `run` will fill."""
        out = _empty(stored)
        self.into(stored, out)
        return out

    def separate(self) -> "TensorFetch":
        """A new, empty fetch, for tensors that have to be read before the rest."""
        return TensorFetch(self._store)

    def now(self, stored: StoredTensor) -> NDArray[Any]:
        """Reads one tensor at once, apart from the others."""
        alone = self.separate()
        out = alone.array(stored)
        alone.run()
        return out

    def sliced(self, stored: StoredTensor, rows: range) -> NDArray[Any]:
        """Reads some rows at once: one by one if they lie far apart, and otherwise with those in between."""
        if rows and stored.extents and abs(rows.step) * nbytes(stored.array) > MAX_CHUNK * stored.shape[0]:
            found = [self.array(stored.rows(row, row + 1)) for row in rows]
            self.run()
            return np.concatenate(found)
        low, high = sorted((rows[0], rows[-1])) if rows else (0, -1)
        return self.now(stored.rows(low, high + 1))[:: rows.step]

    @property
    def jobs(self) -> list[Job]:
        """Those that have not run, in the order of their files."""
        return sorted(self._jobs, key=lambda job: [(it.content.id, it.offset) for it in job.stored.extents[:1]])

    def run(self) -> None:
        jobs = self.jobs
        self.run_from(jobs, _SequentialRead(self._store, [it for job in jobs for it in job.stored.extents]).read)

    def run_from(self, jobs: Sequence[Job], read: Callable[[tuple[Extent, ...]], Iterator[Bytes]]) -> None:
        """Runs some of the jobs, in this order, with the bytes that `read` gives."""
        taken = set(map(id, jobs))
        self._jobs = [job for job in self._jobs if id(job) not in taken]
        for stored, given, deliver in jobs:
            out = _empty(stored) if given is None else given
            memory, done = raw_bytes(out), 0
            if memory.size:
                for data in read(stored.extents) if stored.extents else blocks(stored.array.open()):
                    memory[done : done + len(data)] = np.frombuffer(data, np.uint8)
                    done += len(data)
            if done != memory.size:
                raise Damaged(f"the file of the tensor {stored.array.name!r} ends too soon")
            if deliver:
                deliver(out)


def _empty(stored: StoredTensor) -> NDArray[Any]:
    return np.empty(stored.shape, numpy_dtype(stored.dtype))


class _SequentialRead:
    """Reads extents in the order given. Adjacent ones make a run, and the next runs are fetched before one ends."""

    def __init__(self, store: Store, extents: list[Extent]) -> None:
        self._runs: list[Extent] = []
        self._run_of: dict[tuple[bytes, int, int], int] = {}
        for extent in extents:
            content, offset, length, _ = extent
            if self._runs and _continues(last := self._runs[-1], extent):
                self._runs[-1] = last._replace(length=max(last.length, offset + length - last.offset))
            else:
                self._runs.append(extent)
            self._run_of[content.id, offset, length] = len(self._runs) - 1
        self._starts = [0, *itertools.accumulate(run.length for run in self._runs)]
        self._expected = 1  # the runs before this one are on their way
        self._open = functools.lru_cache(_MAX_RUNS_AHEAD + 1)(lambda number: _reader_of(store, self._runs[number]))
        for content in list({run.content.id: run.content for run in self._runs}.values())[:_MAX_RUNS_AHEAD]:
            store.expect_read(content)

    def read(self, extents: tuple[Extent, ...]) -> Iterator[Bytes]:
        for content, offset, length, _ in extents:
            number = self._run_of[content.id, offset, length]
            run, reader = self._runs[number], self._open(number)
            for start in range(offset, offset + length, MAX_CHUNK):  # as chunks are cut, so that no two need joining
                data = reader.view(start, min(MAX_CHUNK, offset + length - start))
                self._expect(number, self._starts[number] + start - run.offset + _AHEAD)
                yield data

    def _expect(self, current: int, horizon: int) -> None:
        stop = min(bisect.bisect_left(self._starts, horizon), len(self._runs), current + _MAX_RUNS_AHEAD)
        for number in range(self._expected, stop):
            self._open(number).prefetch(_AHEAD)
        self._expected = max(self._expected, stop)


def _continues(run: Extent, extent: Extent) -> bool:
    is_alike = (run.content.id, run.once) == (extent.content.id, extent.once)
    return is_alike and 0 <= extent.offset - run.offset <= run.length + _MAX_GAP


def _reader_of(store: Store, run: Extent) -> FileReader:
    reader = store.open(run.content, run.once)
    reader.will_read(run.offset, run.offset + run.length)
    return reader
