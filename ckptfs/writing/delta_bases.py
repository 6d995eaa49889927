"""Finds the chunk that held the same tensor in an earlier step, so that a new chunk can be stored as a delta of it.

A delta needs its base in the cache, so only checkpoints that this machine saved or opened are considered.
"""

import bisect
import functools
import itertools
import math
import operator
import re
import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress

import cachetools
import numpy as np

from ckptfs.adapters.optimizers import is_optimizer
from ckptfs.catalog import file_names
from ckptfs.catalog.contents import StoredContents
from ckptfs.errors import Damaged
from ckptfs.store.data.codec import SMALL
from ckptfs.store.data.deltas import NO_CANDIDATES, Candidates
from ckptfs.store.log.entries import Content, Directory, File, Path, find, walk
from ckptfs.store.log.records import DIGEST_SIZE
from ckptfs.writing.cutting import Bases, Cut, by_range, cut_gap, cut_span

_MAX_CHUNKS = 2_000_000  # at 40 bytes each
_SERIES_CHARGE = 100  # a series counts as this many chunks more
_IN_USE_SECONDS = 3600.0  # assumed of a series until two of its steps are known
_MAX_RUNS = 64
_MAX_EARLIER = 1000  # files of a run
_MAX_SIBLINGS = 64
_MAX_CANDIDATES = 8
_METRIC, _SHARD = re.compile(r"[0-9]+\.[0-9]+"), re.compile(r"[0-9]+-of-")


class _Chunks:
    """The digests of a series' newest file, by the keys of its cuts.

    Only the keys' hashes are kept, since a wrong base costs nothing but a try.
    """

    def __init__(self, version: bytes, digests: Mapping[int, bytes], noted: float, in_use_since: float) -> None:
        hashes = sorted(itertools.islice(digests, _MAX_CHUNKS - _SERIES_CHARGE))
        self.version, self.noted, self.in_use_since = version, noted, in_use_since
        self.charge = len(hashes) + _SERIES_CHARGE
        self._hashes = np.array(hashes, np.int64).data
        self._digests = b"".join(map(digests.__getitem__, hashes))

    def get(self, cut: Cut) -> bytes:
        position = bisect.bisect_left(self._hashes, wanted := hash(cut.key))
        is_there = position < len(self._hashes) and self._hashes[position] == wanted
        return self._digests[position * DIGEST_SIZE : (position + 1) * DIGEST_SIZE] if is_there else b""


class Lineage:
    """Remembers the latest chunks of each tensor, by series.

    A series is one file across steps, such as `step-*/rank-3.pt`. Tensors are tracked by series and not by name alone,
    because different ranks, averaged weights and the jobs of a sweep all use the same tensor names.
    """

    def __init__(self, contents: StoredContents) -> None:
        self.contents = contents
        self._unread: deque[tuple[Path, Content, float]] = deque(maxlen=_MAX_SIBLINGS)
        self._lock = threading.Lock()
        self._series = cachetools.LRUCache[Path, _Chunks](_MAX_CHUNKS, lambda chunks: chunks.charge)
        self._siblings = cachetools.LRUCache[Path, list[Path]](_MAX_RUNS)  # the series of each run, newest first
        self._earlier = functools.lru_cache(_MAX_RUNS)(self._find_earlier)

    def note(self, path: Path, content: Content) -> None:
        """Record a file that was saved or opened. One with a temporary name is skipped: its series is not known yet."""
        content = self.contents.store.provisional.resolve(content)
        if _has_chunks(path, content) and not file_names.is_temporary(path[-1]):
            self._unread.append((path, content, time.time()))

    def bases(self, path: Path) -> Bases:
        """Return a function that gives the candidate bases for each cut of a file that is being saved at `path`.

        That is the tensor's previous chunk in the same series, or failing that, its chunks in the most similar series.
        """
        run, own = _run(path), functools.cache(lambda: _series(path))
        recall = functools.cache(lambda everything: self._recall(run, own(), everything))

        @functools.cache
        def siblings() -> list[_Chunks]:
            with self._lock:
                return list(filter(None, map(self._series.get, _nearest(self._siblings.get(run, []), own()))))

        def candidates(cut: Cut) -> Candidates:
            if not (cut.key[0] or file_names.names_a_checkpoint(path[-1])):
                return NO_CANDIDATES
            while self._unread:
                with suppress(IndexError):
                    self._learn(*self._unread.popleft())
            for everything in (False, True):
                with self._lock:
                    before = self._series.get(own())
                if before and (digest := before.get(cut)):
                    since = before.in_use_since if may_become_base(path, cut) else math.inf
                    return Candidates([digest], are_guesses=False, in_use_since=since)
                recall(everything)
            found = filter(None, (chunks.get(cut) for chunks in siblings()))
            return Candidates(list(itertools.islice(found, _MAX_CANDIDATES)))

        return candidates

    def _recall(self, run: Path, own: Path, everything: bool) -> None:
        """Index checkpoints that an earlier process cached: the series `own`, or with `everything` those near it."""
        earlier = self._earlier(run)
        for series in _nearest(list(earlier)[::-1], own)[:_MAX_SIBLINGS] if everything else [own]:
            if found := earlier.pop(series, None):
                self._learn(*found, noted=None)

    def _find_earlier(self, run: Path) -> dict[Path, tuple[Path, Content]]:
        """Find the newest cached checkpoint of each series in a run. Later saves arrive through `note`."""
        store = self.contents.store
        top = find(store.log.state.root, run)
        if not isinstance(top, Directory):
            return {}
        entries = walk(top, run) if run else (((name,), entry) for name, entry in top.children.items())
        files = [
            (entry.saved, path, content)
            for path, entry in entries
            if isinstance(entry, File) and _has_chunks(path, content := entry.content)
            if any(piece.digest in store.cache for piece in (*content.layout, *content.pieces))
        ]
        files.sort(key=lambda file: file[:2])
        return {_series(path): (path, content) for _, path, content in files[-_MAX_EARLIER:]}

    def _learn(self, path: Path, content: Content, noted: float | None) -> None:
        """Index the chunks of one file. Unless this process has `noted` it, it replaces nothing that is indexed."""
        with suppress(Damaged):
            pieces = by_range(self.contents.store.pieces(content))
            spans = self.contents.stored_layout(content).spans
            cuts = [cut for span in spans if span.length >= SMALL for cut in cut_span(span)]
            found = (
                (cut, pieces.get((cut.offset, cut.length))) for cut in (cuts if spans else cut_gap(0, content.size))
            )
            digests = {hash(cut.key): piece.digest for cut, piece in found if piece and piece.digest}
            run, series, long_ago = _run(path), _series(path), time.time() - _IN_USE_SECONDS
            with self._lock:
                before = self._series.get(series)
                if digests and not (before and (noted is None or before.version == content.id)):
                    self._series[series] = _Chunks(
                        content.id, digests, noted or long_ago, before.noted if before else long_ago
                    )
                    others = [each for each in self._siblings.get(run, []) if each != series]
                    self._siblings[run] = ([series, *others] if noted else [*others, series])[:_MAX_EARLIER]


def may_become_base(path: Path, cut: Cut) -> bool:
    """Return whether to cache a chunk as a future base. Optimizer state changes too much for deltas to pay."""
    has_numbers = cut.width > 1 if cut.key[0] else file_names.names_a_checkpoint(path[-1])
    return has_numbers and not is_optimizer(path[-1], cut.key[0])


def _has_chunks(path: Path, content: Content) -> bool:
    """Return whether a file can supply bases. A TensorFlow data file has no layout, and is matched by offset."""
    return content.size >= SMALL and bool(
        content.layout or (content.pieces and file_names.names_a_checkpoint(path[-1]))
    )


def _run(path: Path) -> Path:
    """Return the top-level directory that a file is in."""
    return path[:-1][:1]


def _series(path: Path) -> Path:
    """Return `path` with its step number and metric removed.

    If a name has an explicit step, such as `step-100`, a bare number elsewhere in the path is a job's ID and stays.
    """
    found = [file_names.numbered(name, directory=True) for name in path[:-1]] + [
        file_names.numbered(file_names.save_name(path[-1]))
    ]
    is_worded = any(step and step.unit for step in found)
    return tuple(
        _METRIC.sub("", step.rest) + "".join(_SHARD.findall(name)) if step and (step.unit or not is_worded) else name
        for name, step in zip(path, found, strict=True)
    )


def _nearest(others: list[Path], own: Path) -> list[Path]:
    """Sort series by how many leading directories they share with `own`, most first."""
    return sorted(others, key=lambda series: -sum(itertools.takewhile(bool, map(operator.eq, series, own))))
