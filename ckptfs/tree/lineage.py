"""Which chunk held the same numbers a step ago: the candidates for deltas.

A delta needs its base in the cache, so only checkpoints that this process saved or opened are considered.
"""

import threading
from collections import deque
from contextlib import suppress

import cachetools

from ckptfs.errors import Damaged
from ckptfs.store.codec import SMALL
from ckptfs.store.entries import Content, Path
from ckptfs.tree.contents import StoredContents
from ckptfs.tree.ingest import Bases, Cut, by_range, cut_span

_MAX_CHUNKS = 50_000


class Lineage:
    def __init__(self, contents: StoredContents) -> None:
        self._contents = contents
        self._unread: deque[tuple[Path, Content]] = deque(maxlen=32)
        self._lock = threading.Lock()
        self._digests = cachetools.LRUCache[object, bytes](_MAX_CHUNKS)

    def note(self, path: Path, content: Content) -> None:
        if content.layout and content.size >= SMALL:
            self._unread.append((path, content))

    def bases(self, path: Path) -> Bases:
        """The bases for a file that is being saved at `path`."""
        with suppress(IndexError):
            while True:
                self._learn(*self._unread.popleft())

        def base(cut: Cut) -> bytes:
            with self._lock:
                found = (self._digests.get((scope, cut.key)) for scope in _scopes(path))
                return next(filter(None, found), b"")

        return base

    def _learn(self, path: Path, content: Content) -> None:
        with suppress(Damaged):
            pieces = by_range(self._contents.store.pieces(content))
            spans = self._contents.layout(content).spans
            with self._lock:
                for cut in (cut for span in spans if span.length >= SMALL for cut in cut_span(span)):
                    if piece := pieces.get((cut.offset, cut.length)):
                        self._digests.update({(scope, cut.key): piece.digest for scope in _scopes(path)})


def may_become_base(path: Path, cut: Cut) -> bool:
    """Whether a chunk is worth a place in the cache. An optimizer's moments change too much from step to step."""
    return bool(cut.key and cut.width > 1 and "optim" not in f"{path[-1]} {cut.key[0]}".lower())


def _scopes(path: Path) -> tuple[Path, Path]:
    """A file of the same name in the same run comes first: the files of several ranks have the same keys."""
    run = path[:-1][:1]
    return run + path[-1:], run
