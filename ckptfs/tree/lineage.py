"""Which chunk held the same numbers a step ago: the candidates for deltas.

A delta needs its base in the cache, so only checkpoints that this machine saved or opened are considered.
"""

import functools
import re
import threading
from collections import deque
from collections.abc import Hashable
from contextlib import suppress

import cachetools

from ckptfs.errors import Damaged
from ckptfs.store.codec import SMALL
from ckptfs.store.entries import Content, Directory, File, Path, find, walk
from ckptfs.tree.contents import StoredContents
from ckptfs.tree.ingest import Bases, Cut, by_range, cut_span

_MAX_CHUNKS = 50_000
_MAX_RUNS = 64
_MAX_EARLIER = 1000  # files of a run
_OPTIMIZER = re.compile(r"optim(i[sz]er|s?(?![a-z]))", re.IGNORECASE)  # and not "optimized"


class Lineage:
    def __init__(self, contents: StoredContents) -> None:
        self._contents = contents
        self._unread: deque[tuple[Path, Content]] = deque(maxlen=32)
        self._lock = threading.Lock()
        self._digests = cachetools.LRUCache[object, bytes](_MAX_CHUNKS)
        self._earlier = functools.lru_cache(_MAX_RUNS)(self._find_earlier)

    def note(self, path: Path, content: Content) -> None:
        if _has_chunks(content):
            self._unread.append((path, content))

    def bases(self, path: Path) -> Bases:
        """The bases for a file that is being saved at `path`."""
        with suppress(IndexError):
            while True:
                self._learn(*self._unread.popleft(), is_newest=True)
        recall = functools.cache(lambda: self._recall(path))

        def known(cut: Cut) -> bytes:
            with self._lock:
                found = (self._digests.get((scope, cut.key)) for scope in _scopes(path))
                return next(filter(None, found), b"")

        def base(cut: Cut) -> bytes:
            if (found := known(cut)) or not cut.key:
                return found
            recall()
            return known(cut)

        return base

    def _recall(self, path: Path) -> None:
        """Learn from the file most like this one that an earlier process left in the cache."""
        earlier = self._earlier(_run(path))
        if found := next((earlier[key] for key in _likenesses(path) if key in earlier), None):
            self._learn(*found, is_newest=False)

    def _find_earlier(self, run: Path) -> dict[Hashable, tuple[Path, Content]]:
        """The newest cached checkpoint of each likeness. What is saved after this is noted."""
        store = self._contents.store
        top = find(store.log.state.root, run)
        if not isinstance(top, Directory):
            return {}
        entries = walk(top, run) if run else (((name,), entry) for name, entry in top.children.items())
        files = [
            (entry.saved, path, content)
            for path, entry in entries
            if isinstance(entry, File) and _has_chunks(content := entry.content)
            if any(piece.digest in store.cache for piece in (*content.layout, *content.pieces))
        ]
        files.sort(key=lambda file: file[:2])
        return {key: (path, content) for _, path, content in files[-_MAX_EARLIER:] for key in _likenesses(path)}

    def _learn(self, path: Path, content: Content, is_newest: bool) -> None:
        with suppress(Damaged):
            pieces = by_range(self._contents.store.pieces(content))
            spans = self._contents.layout(content).spans
            with self._lock:
                for cut in (cut for span in spans if span.length >= SMALL for cut in cut_span(span)):
                    if piece := pieces.get((cut.offset, cut.length)):
                        keys = ((scope, cut.key) for scope in _scopes(path))
                        self._digests.update({k: piece.digest for k in keys if is_newest or k not in self._digests})


def may_become_base(path: Path, cut: Cut) -> bool:
    """Whether a chunk is worth a place in the cache."""
    return bool(cut.key and cut.width > 1 and not is_optimizer(path[-1], cut.key[0]))


def is_optimizer(*names: str) -> bool:
    """By a tensor's names. An optimizer's moments change too much from step to step to be the bases of deltas."""
    return any(map(_OPTIMIZER.search, names))


def _has_chunks(content: Content) -> bool:
    return bool(content.layout) and content.size >= SMALL


def _run(path: Path) -> Path:
    return path[:-1][:1]


def _scopes(path: Path) -> tuple[Path, Path]:
    """A file of the same name in the same run comes first: the files of several ranks have the same keys."""
    return _run(path) + path[-1:], _run(path)


def _likenesses(path: Path) -> tuple[Hashable, ...]:
    """What the same file of another step may have in common with this one, the surest first."""
    unnumbered = tuple(re.sub(r"\d+", "", name) for name in path)
    return (unnumbered, path[-1]), unnumbered, path[-1]
