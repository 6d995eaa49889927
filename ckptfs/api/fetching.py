"""Reads many tensors in one pass: in the order of their files, in parallel, and no bytes but theirs."""

import bisect
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckptfs.adapters.arrays import nbytes
from ckptfs.adapters.dtypes import itemsize, numpy_dtype
from ckptfs.adapters.layout import Array, Source, Tensor
from ckptfs.adapters.sources import Slice, blocks
from ckptfs.errors import Damaged
from ckptfs.store.backend import Bytes
from ckptfs.store.codec import MAX_CHUNK
from ckptfs.store.entries import Content
from ckptfs.store.reader import Reader
from ckptfs.tree.contents import StoredContents
from ckptfs.tree.step import Step

_MAX_GAP = 4096  # the headers that a format puts between two tensors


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
        ends = _ends_of_runs([extent for job in jobs for extent in job.stored.extents])

        @functools.lru_cache(16)
        def open_run(content: Content, end: int) -> Source:
            source = self._contents.open_whole(content)
            if isinstance(source, Reader):
                source.limit = end
            return source

        def pieces(extents: tuple[Extent, ...]) -> Iterator[Bytes]:
            for content, offset, length in extents:
                source = open_run(content, ends[content.id][bisect.bisect_left(ends[content.id], offset + length)])
                read = source.view if isinstance(source, Reader) else source.read
                for start in range(0, length, MAX_CHUNK):  # as chunks are cut, so that no two need joining
                    yield read(offset + start, min(MAX_CHUNK, length - start))

        for stored, given, deliver in jobs:
            out = _empty(stored) if given is None else given
            memory, done = raw_bytes(out), 0
            if memory.size:
                for data in pieces(stored.extents) if stored.extents else blocks(stored.array.open()):
                    memory[done : done + len(data)] = np.frombuffer(data, np.uint8)
                    done += len(data)
            if done != memory.size:
                raise Damaged(f"the file of the tensor {stored.array.name!r} ends too soon")
            if deliver:
                deliver(out)


def _empty(stored: Stored) -> NDArray[Any]:
    return np.empty(stored.shape, numpy_dtype(stored.dtype))


def _ends_of_runs(extents: list[Extent]) -> dict[bytes, list[int]]:
    """By file, where each run of adjacent extents ends: read-ahead goes that far."""
    ends: dict[bytes, list[int]] = defaultdict(list)
    for content, offset, length in sorted(extents, key=lambda extent: extent.offset):
        found = ends[content.id]
        if found and offset <= found[-1] + _MAX_GAP:
            found[-1] = max(found[-1], offset + length)
        else:
            found.append(offset + length)
    return ends
