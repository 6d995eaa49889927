"""Lists a store's external objects on demand, and decides when a listing is too old to use."""

import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace

from ckptfs.errors import CkptfsError
from ckptfs.store.backends.interface import ROOT, Backend
from ckptfs.store.external.folders import MAX_DEPTH, ExternalFolder, KeyTree, gather, updated
from ckptfs.store.log.entries import Path, find
from ckptfs.store.log.state import State
from ckptfs.system.threads import run_in_thread

log = logging.getLogger(__name__)

_MAX_AGE = 2.0
_TRUSTED_EMPTY = 10.0
_SLOW_LISTING = 0.5  # seconds: while such a listing is in use, it is renewed in the background
_MAX_SEPARATE = 8


@dataclass(frozen=True)
class Patience:
    """How a caller waits for listings."""

    relisting: float | None = None  # after this many seconds the earlier listing will do; None for never
    outage: CkptfsError | None = None  # the store is known to be out of reach
    announce: Callable[[], None] = lambda: None  # called before any wait


@dataclass(frozen=True)
class _ListingTime:
    """When a listing began, and how long it took."""

    began: float = -math.inf
    seconds: float = 0.0

    @property
    def lifetime(self) -> float:
        """How long the listing is used. It grows with its cost, so that listing takes a small share of the time."""
        return min(20 * self.seconds, max(_MAX_AGE, 4 * self.seconds))


_ALWAYS_WAIT = Patience()


class ExternalTree:
    """The external objects that have been listed so far, in `root`."""

    def __init__(self, backend: Backend, state: Callable[[], State]) -> None:
        self._backend = backend
        self._state = state
        self._lock = threading.Lock()
        self._updating = threading.Lock()
        self._listings: dict[
            tuple[Path, bool], _ListingTime
        ] = {}  # by directory, and whether all below it was listed too
        self._running: dict[tuple[Path, bool], tuple[float, Future[None]]] = {}
        self._probed = -math.inf
        self.present = False  # whether the store has any external objects
        self.root = ExternalFolder()

    def probe(self) -> bool:
        """Return whether the store has any external objects. While it has none, this is the only request they cost."""
        if not self.present:
            self.present = any(item.key not in ("", ROOT) for item in self._backend.list_external("", deep=False))
            self._probed = time.monotonic()
        return self.present

    def look(self, path: Path, deep: bool = False, patience: Patience = _ALWAYS_WAIT) -> None:
        """Bring `root` up to date for the directory at `path`, and if `deep` for all below it."""
        if patience.relisting is None and time.monotonic() - self._probed > _TRUSTED_EMPTY:
            self.probe()
        if not self.present:
            return
        for depth in range(len(path)):
            if not self.root.at(path[: depth + 1]):
                self._renew([path[:depth]], False, patience)
        self._renew([path], deep, patience)
        if not deep and (folder := self.root.at(path)):
            # A directory disappears once everything in it is hidden, so list those that have hidden objects.
            state = self._state()
            marked = ((*path, name) for name in state.marks.at(path).below if name in folder.folders)
            doubtful = [each for each in marked if not find(state.root, each)]
            self._renew(doubtful if len(doubtful) <= _MAX_SEPARATE else [path], True, patience)

    def expire(self) -> None:
        """Make the next `look` list again, because something is known to have changed."""
        with self._lock:
            self._listings = {
                key: replace(each, began=each.began - max(each.lifetime, _MAX_AGE))
                for key, each in self._listings.items()
            }

    def _renew(self, paths: list[Path], deep: bool, patience: Patience) -> None:
        """List those of `paths` whose listing is too old, and wait for them as long as `patience` says."""
        awaited: list[tuple[float | None, Future[None]]] = []
        for path in filter(self.root.at, paths):
            last = self._last_listing(path, deep)
            age, known = time.monotonic() - last.began, last.began > -math.inf
            if age < last.lifetime or (known and patience.outage):
                continue
            if patience.outage:
                raise patience.outage
            if not known or patience.relisting is None:
                patience.announce()
                awaited.append((None, self._start(path, deep)[1]))
            elif last.seconds > _SLOW_LISTING and age < 4 * last.lifetime:
                self._start(path, deep)
            else:
                patience.announce()
                began, future = self._start(path, deep)
                awaited.append((began + patience.relisting, future))
        for until, future in awaited:
            if until is None:
                future.result()
            else:
                wait([future], max(until - time.monotonic(), 0))

    def _last_listing(self, path: Path, deep: bool) -> _ListingTime:
        """Return the most recent listing that covered `path`."""
        keys = [(path, deep), *((path[:depth], True) for depth in range(len(path) + 1))]
        listings = [found for key in keys if (found := self._listings.get(key))]
        folder = self.root.at(path)
        if not listings or not (deep or (folder and folder.listed)):
            return _ListingTime()
        # A directory that was only listed as part of a large tree must not get that listing's long lifetime.
        return _ListingTime(
            max(each.began for each in listings), listings[0].seconds if keys[0] in self._listings else 0.1
        )

    def _start(self, path: Path, deep: bool) -> tuple[float, Future[None]]:
        """Start a listing in the background, or join the one under way. Return its start time and its future."""

        def run() -> None:
            try:
                self._list(path, deep, began)
            except Exception as error:
                log.info("runs/%s could not be listed: %s", ascii("/".join(path))[1:-1], error)
                raise
            finally:
                with self._lock:
                    del self._running[path, deep]

        with self._lock:
            if (path, deep) not in self._running:
                began = time.monotonic()
                self._running[path, deep] = began, run_in_thread(run)
            return self._running[path, deep]

    def _list(self, path: Path, deep: bool, began: float) -> None:
        def is_newer(at: Path) -> bool:
            keys = ((at, True),) if deep else ((at, False), *((at[:depth], True) for depth in range(len(at) + 1)))
            return any(self._listings.get(key, _ListingTime()).began > began for key in keys)

        def with_listing(folder: ExternalFolder, rest: Path) -> ExternalFolder | None:
            if not rest:
                return updated(folder, found, deep, path, is_newer) if found else None
            if rest[0] not in folder.folders:
                return folder
            inner = with_listing(folder.folders[rest[0]], rest[1:])
            if inner is folder.folders[rest[0]]:
                return folder
            others = {name: each for name, each in folder.folders.items() if name != rest[0]}
            return replace(folder, folders={**others, rest[0]: inner} if inner else others)

        if folder := self.root.at(path):
            listing = self._backend.list_external(folder.prefix, deep or len(path) >= MAX_DEPTH)
            found: KeyTree | None = gather(listing, folder.prefix, len(path))
            with self._updating:
                self.root = with_listing(self.root, path) or ExternalFolder(listed=True)
                with self._lock:
                    self._listings[path, deep] = _ListingTime(began, time.monotonic() - began)
                    if self.root.is_empty:
                        self.present, self._listings = False, {}
