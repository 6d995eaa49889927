"""Opening the store that a STORE argument names."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ckptfs import control
from ckptfs.errors import NotFound, UsageError

if TYPE_CHECKING:
    from ckptfs.store.store import Store


@dataclass(frozen=True)
class Access:
    """The options that say how to reach a store."""

    endpoint: str | None
    cache_dir: str | None
    cache_size: int
    deadline: float

    @property
    def cache(self) -> str:
        from ckptfs.system.paths import default_cache_dir

        return os.path.abspath(self.cache_dir or default_cache_dir())

    def open(self, store: str) -> "Store":
        return self._open(store, self.endpoint)

    @contextmanager
    def reading(self, store: str) -> Iterator["Store"]:
        """Open STORE for reading. A mountpoint stands for the store that is mounted there."""
        endpoint = self.endpoint
        if place := control.locate(store):
            status = control.ask(place[0], "status")
            store, endpoint = status["store"], status["endpoint"]
        with closing(self._open(store, endpoint)) as opened:
            yield opened if place else _existing(opened, store)

    @contextmanager
    def writing(self, store: str, existing: bool = True) -> Iterator["Store"]:
        refuse_mountpoint(store)
        with closing(self.open(store)) as opened:
            yield _existing(opened, store) if existing else opened

    def keep_apart(self, store: str, directory: str, what: str) -> None:
        """Refuse a store or a cache that would be mounted over or synced, and a store that would show them."""
        from ckptfs.system.paths import is_inside, refuse_inside

        url = _url(store)
        refuse_inside(url, directory, what)
        refuse_inside(url, self.cache, "its cache")
        if is_inside(url, directory) or is_inside(self.cache, directory):
            raise UsageError(f"neither the store nor the cache may be inside {directory}")

    def _open(self, store: str, endpoint: str | None) -> "Store":
        from ckptfs.store.store import open_store

        return open_store(store, endpoint, cache_dir=self.cache, cache_size=self.cache_size, deadline=self.deadline)


def url_of(store: str) -> str:
    """Return the canonical URL of the store that STORE names, even by a path in its mount."""
    place = control.locate(store)
    url = _url(control.ask(place[0], "status")["store"] if place else store)
    return os.path.realpath(url) if os.path.isabs(url) else url


def refuse_mountpoint(store: str) -> None:
    if place := control.locate(store):
        raise UsageError(f"{place[0]} is a mountpoint: name its store, which `ckptfs status` shows")


def novelty(store: str) -> str:
    """Return a notice if STORE is an empty or missing local directory, which may be a typing mistake."""
    url = _url(store)
    is_new = os.path.isabs(url) and not (os.path.isdir(url) and os.listdir(url))
    return f"{url} is a new local store, which the first save creates" if is_new else ""


def _url(store: str) -> str:
    from ckptfs.store.backends.connecting import connect
    from ckptfs.system.paths import is_local

    return connect(store).url if is_local(store) else store.rstrip("/")


def _existing(opened: "Store", store: str) -> "Store":
    if not opened.exists and not opened.external.probe():
        raise NotFound(f"{store} is neither a store nor a mountpoint: nothing was ever saved there")
    return opened
