"""Reads many tensors in one pass: in the order of their files, in parallel, and no bytes but theirs."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckptfs.adapters.arrays import nbytes
from ckptfs.adapters.dtypes import itemsize, numpy_dtype
from ckptfs.adapters.layout import Array, Tensor
from ckptfs.adapters.sources import Slice, blocks
from ckptfs.errors import Damaged
from ckptfs.store.backend import Bytes
from ckptfs.store.codec import MAX_CHUNK
from ckptfs.store.entries import Content
from ckptfs.store.reader import Reader
from ckptfs.tree.contents import StoredContents
from ckptfs.tree.step import Step

_MAX_GAP = 4096  # the headers that a format puts between two tensors
_AHEAD = 32 << 20
_MAX_RUNS_AHEAD = 64


class Extent(NamedTuple):
    content: Content
    offset: int
    length: int


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor that has not been read."""

    array: Array
    kind: str = "numpy"  # what it is read as: also "torch", "tensorflow", or "scalar" for a NumPy scalar
    extents: tuple[Extent, ...] = ()  # its bytes in order, where files hold them plainly

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> str:
        return self.array.dtype

    def rows(self, start: int, stop: int) -> "Stored":
        row, whole = math.prod(self.shape[1:]) * itemsize(self.dtype), self.array
        low, high, extents = start * row, stop * row, []
        array = Array(
            whole.name, whole.dtype, (stop - start, *whole.shape[1:]), lambda: Slice(whole.open(), low, high - low)
        )
        position = 0
        for content, offset, length in self.extents:
            first, last = max(low - position, 0), min(high - position, length)
            if first < last:
                extents.append(Extent(content, offset + first, last - first))
            position += length
        return replace(self, array=array, extents=tuple(extents))


def locate(step: Step, tensor: Tensor, kind: str = "numpy") -> Stored:
    array, extents, done = step.array(tensor), [], 0
    for part in sorted(tensor.parts, key=lambda part: part.start or ()):
        shape, (first, *others) = part.shape or tensor.shape, part.start or (0,)
        is_next_rows = first == done and not any(others) and shape[1:] == tensor.shape[1:]
        is_plain = part.length == math.prod(shape) * itemsize(tensor.dtype)
        if part.encoding or part.strides or part.big_endian or not (is_next_rows and is_plain):
            return Stored(array, kind)
        extents.append(Extent(step.files[part.file].content, part.offset, part.length))
        done += shape[0] if shape else 1
    return Stored(array, kind, tuple(extents) if sum(each.length for each in extents) == nbytes(array) else ())


def raw_bytes(values: NDArray[Any]) -> NDArray[np.uint8]:
    """The memory of a C-contiguous array."""
    return values.reshape(-1).view(np.uint8)


class _Job(NamedTuple):
    stored: Stored
    out: NDArray[Any] | None
    deliver: Callable[[NDArray[Any]], object] | None


class Fetch:
    """Collects what is wanted. Nothing is read, and so nothing is changed, before `run`."""

    def __init__(self, contents: StoredContents) -> None:
        self._contents = contents
        self._jobs: list[_Job] = []

    def into(self, stored: Stored, out: NDArray[Any]) -> None:
        """`out` is C-contiguous, and has as many bytes as `stored`."""
        self._jobs.append(_Job(stored, out, None))

    def then(self, stored: Stored, deliver: Callable[[NDArray[Any]], object]) -> None:
        """For values that are passed on, so that only one tensor is held at a time."""
        self._jobs.append(_Job(stored, None, deliver))

    def array(self, stored: Stored) -> NDArray[Any]:
        """An array that `run` will fill."""
        out = _empty(stored)
        self.into(stored, out)
        return out

    def now(self, stored: Stored) -> NDArray[Any]:
        """Reads one tensor at once, apart from the others."""
        alone = Fetch(self._contents)
        out = alone.array(stored)
        alone.run()
        return out

    def run(self) -> None:
        jobs, self._jobs = self._jobs, []
        jobs.sort(key=lambda job: [(first.content.id, first.offset) for first in job.stored.extents[:1]])
        reading = _Pass(self._contents, [extent for job in jobs for extent in job.stored.extents])
        for stored, given, deliver in jobs:
            out = _empty(stored) if given is None else given
            memory, done = raw_bytes(out), 0
            if memory.size:
                for data in reading.read(stored.extents) if stored.extents else blocks(stored.array.open()):
                    memory[done : done + len(data)] = np.frombuffer(data, np.uint8)
                    done += len(data)
            if done != memory.size:
                raise Damaged(f"the file of the tensor {stored.array.name!r} ends too soon")
            if deliver:
                deliver(out)


def _empty(stored: Stored) -> NDArray[Any]:
    return np.empty(stored.shape, numpy_dtype(stored.dtype))


class _Pass:
    """Reads extents in the order given. Adjacent ones make a run, and the next runs are fetched before one ends."""

    def __init__(self, contents: StoredContents, extents: list[Extent]) -> None:
        self._runs: list[Extent] = []
        self._run_of: dict[tuple[bytes, int, int], int] = {}
        for content, offset, length in extents:
            last = self._runs[-1] if self._runs else None
            if last and last.content.id == content.id and 0 <= offset - last.offset <= last.length + _MAX_GAP:
                self._runs[-1] = last._replace(length=max(last.length, offset + length - last.offset))
            else:
                self._runs.append(Extent(content, offset, length))
            self._run_of[content.id, offset, length] = len(self._runs) - 1
        self._starts = [0, *itertools.accumulate(run.length for run in self._runs)]
        self._expected = 1  # the runs before this one are on their way
        self._open = functools.lru_cache(16)(lambda number: contents.open_whole(self._runs[number].content))
        for content in list({run.content.id: run.content for run in self._runs}.values())[:_MAX_RUNS_AHEAD]:
            contents.store.expect_read(content)

    def read(self, extents: tuple[Extent, ...]) -> Iterator[Bytes]:
        for content, offset, length in extents:
            number = self._run_of[content.id, offset, length]
            run, source = self._runs[number], self._open(number)
            if isinstance(source, Reader):
                source.limit = run.offset + run.length
            read = source.view if isinstance(source, Reader) else source.read
            for start in range(offset, offset + length, MAX_CHUNK):  # as chunks are cut, so that no two need joining
                data = read(start, min(MAX_CHUNK, offset + length - start))
                self._expect(number, self._starts[number] + start - run.offset + _AHEAD)
                yield data

    def _expect(self, current: int, horizon: int) -> None:
        stop = min(bisect.bisect_left(self._starts, horizon), len(self._runs), current + _MAX_RUNS_AHEAD)
        for number in range(self._expected, stop):
            _, offset, length = self._runs[number]
            if isinstance(source := self._open(number), Reader):
                source.expect(offset, offset + min(length, _AHEAD))
        self._expected = max(self._expected, stop)
