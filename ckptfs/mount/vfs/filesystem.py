"""The whole filesystem: its parts put together, and the work that goes on between calls."""

import logging
import os
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ckptfs.catalog.contents import StoredContents
from ckptfs.catalog.models import Models
from ckptfs.catalog.nodes import Folder, Node
from ckptfs.errors import CkptfsError
from ckptfs.mount.vfs.deleted import DeletedFiles
from ckptfs.mount.vfs.edited import EditedFiles
from ckptfs.mount.vfs.freshness import Freshness
from ckptfs.mount.vfs.handles import Handles
from ckptfs.mount.vfs.inodes import InodeTable
from ckptfs.mount.vfs.namespace import Namespace
from ckptfs.mount.vfs.outbox.publisher import Publisher
from ckptfs.mount.vfs.outbox.spool import is_full
from ckptfs.mount.vfs.runs import Runs
from ckptfs.store.collector import UnattendedCollector
from ckptfs.store.store import Store
from ckptfs.writing.delta_bases import Lineage

log = logging.getLogger(__name__)

POLL_SECONDS = 0.4
_PROBE_SECONDS = 3.0
DEFAULT_SPOOL_SIZE = 20 << 30


@dataclass(frozen=True)
class Options:
    read_only: bool = False
    write_back: bool = False
    spool_size: int = DEFAULT_SPOOL_SIZE


@dataclass(frozen=True)
class Status:
    store: str
    endpoint: str
    commit: int
    pending_changes: int
    pending_bytes: int
    being_written: list[str]
    cache_bytes: int
    cache_limit: int
    fetched_bytes: int
    sent_bytes: int
    errors: list[str] = field(default_factory=list)


class Filesystem:
    """Its parts are safe to call from any thread. They raise OSError for what a disk would refuse, and CkptfsError."""

    def __init__(self, store: Store, options: Options) -> None:
        self.store = store
        self.options = options
        self.unlisted: Mapping[str, Node] = {}  # more names for the root
        store.external.probe()
        contents = StoredContents(store)
        lock, lineage = threading.RLock(), Lineage(contents)
        inodes = InodeTable(Folder(time.time_ns(), lambda: ["models"], self._top_child))
        self.models = Models(contents)
        self.freshness = Freshness(store)
        self.publisher = publisher = Publisher(contents, lineage, lock, options.spool_size)
        self._edited = edited = EditedFiles(lock, inodes, contents, lineage, publisher, options.write_back)
        self.names = names = Namespace(lock, inodes, publisher, edited, self.freshness)
        self.runs = Runs(lock, inodes, names, store, publisher, edited, self.freshness, options.read_only)
        self.handles = Handles(lock, inodes, names, self.runs, contents, lineage, publisher, edited, self.freshness)
        self._deleted = DeletedFiles(store, self.handles, names, edited, publisher)
        self._closed = threading.Event()

    def start(self) -> None:
        """Take up what an earlier daemon left, and begin the background work."""
        if not self.options.read_only:
            self.publisher.recover()
            self.every(5, self.publisher.recover)  # the daemon before may still have been giving up
            self.every(1, UnattendedCollector(self.store))
        self.every(POLL_SECONDS, self.freshness.poll)
        self.every(_PROBE_SECONDS, self.freshness.probe_external)
        self.every(1, self.handles.save_lazy)
        self.every(1, self._deleted.keep)
        self.every(0.5, self.publisher.spool.sweep_if_due)
        self.every(1, lambda: self.publisher.sync_journal(self.publisher.pending()))

    def every(self, seconds: float, job: Callable[[], object]) -> None:
        """Each job has a thread, because any of them may wait out an outage."""

        def repeat() -> None:
            last_problem = ""
            while not self._closed.wait(seconds):
                try:
                    job()
                    last_problem = ""
                except Exception as error:
                    if str(error) != last_problem and not self._closed.is_set():
                        log.warning("%s", error, exc_info=not isinstance(error, CkptfsError | OSError))
                    last_problem = str(error)

        threading.Thread(target=repeat, name="upkeep", daemon=True).start()

    def flush(self) -> None:
        """Return when all that has been closed is in the store."""
        try:
            self.handles.save_lazy(now=True)
        except OSError as error:
            raise CkptfsError(self._disk_message(error)) from error
        finally:
            self.publisher.drain()
        self.publisher.losses.raise_and_clear()

    def status(self) -> Status:
        store, publisher = self.store, self.publisher
        problems = [
            self._disk_problem(),
            publisher.failure,
            self.freshness.problem,
            store.log.problem,
            publisher.sync_error if publisher.pending() else "",
            *(edited.problem for edited in self._edited.stuck()),
            *publisher.losses.messages(),
            *self._deleted.problems(),
        ]
        return Status(
            store=store.backend.url,
            endpoint=store.backend.endpoint,
            commit=store.log.state.number,
            pending_changes=len(publisher.pending()),
            pending_bytes=publisher.pending_bytes,
            being_written=self.handles.being_written(),
            cache_bytes=store.cache.size,
            cache_limit=store.cache.limit,
            fetched_bytes=store.fetched_bytes,
            sent_bytes=store.sender.sent_bytes,
            errors=list(dict.fromkeys(str(problem) for problem in problems if problem)),
        )

    def statfs(self) -> os.statvfs_result:
        """A store has no size, but a file has to fit into the spool."""
        return self.publisher.spool.statfs()

    def close(self) -> None:
        """Stop at once. What `flush` has not stored stays in the spool."""
        self._closed.set()
        self.publisher.close()
        self.store.close()

    def _disk_problem(self) -> str:
        """Why a save would fail on the local disk now, if it would."""
        if self.options.read_only:
            return ""
        try:
            try:
                self.publisher.spool.probe()
            except OSError as error:
                if is_full(error):
                    self.store.cache.clear()  # as a save would
                self.publisher.spool.probe()
        except OSError as error:
            return self._disk_message(error)
        return ""

    def _disk_message(self, error: OSError) -> str:
        return f"cannot write to the spool in {self.store.cache_dir}: {error.strerror}"

    def _models_root(self) -> Folder:
        """models/ needs every external object."""
        self.freshness.list_external((), deep=True)
        return self.models.root(self.publisher.view)

    def _top_child(self, name: str) -> Node | None:
        if name != "models":
            return self.unlisted.get(name)
        # Only a look inside lists a whole bucket: `ls` of the mountpoint does not.
        mtime_ns = self.publisher.view.mtime_ns
        return Folder(mtime_ns, lambda: self._models_root().names(), lambda name: self._models_root().child(name))
