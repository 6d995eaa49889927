"""A store as the API holds it: opened again in each process, since its threads and sockets do not survive a fork."""

import os
import weakref
from dataclasses import dataclass

from ckptfs import control
from ckptfs.catalog.models import Models
from ckptfs.errors import UsageError
from ckptfs.store.backends.interface import DEFAULT_DEADLINE
from ckptfs.store.data.cache import DEFAULT_CACHE_SIZE
from ckptfs.store.log.entries import NAME_MAX, Directory, Path
from ckptfs.store.store import open_store
from ckptfs.system.allocator import warm_allocator
from ckptfs.system.paths import is_local
from ckptfs.writing.saver import Saver


@dataclass(frozen=True)
class Address:
    store: str
    endpoint_url: str | None = None
    cache_dir: str | None = None
    cache_size: int = DEFAULT_CACHE_SIZE
    deadline: float = DEFAULT_DEADLINE

    def __post_init__(self) -> None:
        if not isinstance(self.cache_size, int) or self.cache_size < 0:
            raise UsageError(f"cache_size is a number of bytes, not {self.cache_size!r}")
        if not isinstance(self.deadline, int | float) or not self.deadline >= 1:
            raise UsageError(f"deadline is a number of seconds, at least 1, not {self.deadline!r}")


class Connection:
    def __init__(self, address: Address) -> None:
        store, endpoint, self.mountpoint = address.store, address.endpoint_url, ""
        if is_local(store):
            store = os.path.realpath(os.path.expanduser(store))
            if mountpoint := control.mountpoint_of(store):
                if mountpoint != store:
                    raise UsageError(f"{store} is inside the mount at {mountpoint}: open that, or its store")
                status = control.ask(store, "status")
                self.mountpoint, store, endpoint = store, status["store"], status["endpoint"]
        # Absolute, so that another process reaches the same store from any working directory.
        cache_dir = address.cache_dir and os.path.abspath(address.cache_dir)
        self._address = Address(store, endpoint, cache_dir, address.cache_size, address.deadline)
        self._opened: dict[int, tuple[Saver, Models]] = {}
        self._open()

    @property
    def saver(self) -> Saver:
        return self._open()[0]

    @property
    def models(self) -> Models:
        return self._open()[1]

    @property
    def deadline(self) -> float:
        return self._address.deadline

    def runs(self, below: Path) -> Directory:
        """The newest tree, with the external objects `below`."""
        return self.saver.store.runs(below, newest=True)

    def require_writable(self) -> None:
        if self.mountpoint:
            raise UsageError(f"{self.mountpoint} is a mountpoint: to write, open its store, {self._address.store}")

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_opened": {}}

    def _open(self) -> tuple[Saver, Models]:
        pid, at = os.getpid(), self._address
        if pid not in self._opened:
            warm_allocator()
            store = open_store(
                at.store, at.endpoint_url, cache_dir=at.cache_dir, cache_size=at.cache_size, deadline=at.deadline
            )
            saver = Saver(store)
            self._opened[pid] = saver, Models(saver.contents)
            weakref.finalize(self, lambda: store.close() if os.getpid() == pid else None)
        return self._opened[pid]


def split_path(text: str) -> Path:
    """The names in a path below runs/."""
    names = tuple(filter(None, text.split("/")))
    for name in names:
        if name in (".", "..") or "\0" in name or len(os.fsencode(name)) > NAME_MAX:
            raise UsageError(f"{name[:80]!r} cannot be the name of a file or directory")
    return names
