"""The whole filesystem: its parts put together, and the work that goes on between requests."""

import functools
import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import dataclass, field

from ckptfs.catalog.contents import StoredContents
from ckptfs.catalog.models import Models
from ckptfs.catalog.nodes import Folder, Node
from ckptfs.errors import CkptfsError, UsageError
from ckptfs.mount.vfs.deleted_files import DeletedFiles
from ckptfs.mount.vfs.edited_files import EditedFiles
from ckptfs.mount.vfs.flusher import Flusher
from ckptfs.mount.vfs.freshness import WATCH_SECONDS, Freshness
from ckptfs.mount.vfs.handles import Handles
from ckptfs.mount.vfs.inodes import InodeTable
from ckptfs.mount.vfs.name_changes import NameChanges
from ckptfs.mount.vfs.namespace import Namespace
from ckptfs.mount.vfs.open_files import OpenFiles
from ckptfs.mount.vfs.outbox.change_queue import ChangeQueue
from ckptfs.mount.vfs.outbox.losses import Losses
from ckptfs.mount.vfs.outbox.publisher import Publisher
from ckptfs.mount.vfs.outbox.recovery import recover_spools
from ckptfs.mount.vfs.resolver import Resolver
from ckptfs.mount.vfs.write_access import WriteAccess
from ckptfs.store.store import Store
from ckptfs.store.unattended import UnattendedCollector
from ckptfs.system.threads import run_in_thread
from ckptfs.writing.delta_bases import Lineage
from ckptfs.writing.drafts.spool import Spool, is_full
from ckptfs.writing.holding import Holders

log = logging.getLogger(__name__)

_ENDING_HOLDS_SECONDS = 2.0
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
    missed_delta_bytes: int = 0  # stored whole, because the cache lacked their bases


class Filesystem:
    """Requests go to `names`, `runs` and `handles`, from any thread.

    They raise OSError for what a disk would refuse, and CkptfsError for the rest.
    """

    def __init__(self, store: Store, options: Options) -> None:
        self.url = store.backend.url
        self.options = options
        self._store = store
        self._hidden: dict[str, Node] = {}
        self._closed = threading.Event()
        contents = StoredContents(store)
        lineage = Lineage(contents)
        self._models = Models(contents)
        self._freshness = freshness = Freshness(store)
        self._losses = losses = Losses(store.cache_dir)
        try:
            self._spool = spool = Spool.create(store.cache_dir)
            self._queue = queue = ChangeQueue(store, contents, spool, options.spool_size)
        except OSError as error:
            problem = f"cannot use the cache {store.cache_dir}: {error.strerror}"
            raise UsageError(f"{problem}; choose another --cache-dir") from error
        self._holders = holders = Holders(store, spool.name)
        Publisher(store, lineage, queue, spool, losses, holders).start()

        inodes = InodeTable(Folder(time.time_ns(), lambda: ["models"], self._root_child))
        self._edited = edited = EditedFiles(inodes, contents, spool)
        opened, resolver = OpenFiles(inodes), Resolver(inodes, edited, queue, freshness)
        self._flusher = flusher = Flusher(
            store, lineage, inodes, edited, opened, queue, losses, spool, holders, options.write_back
        )
        self._deleted = DeletedFiles(
            store, resolver, edited, opened, queue, spool, None if options.read_only else holders
        )
        access = WriteAccess(store, freshness, options.read_only)

        self.names = Namespace(inodes, resolver, edited, freshness)
        self.name_changes = NameChanges(inodes, resolver, edited, flusher, queue, freshness, access, options.write_back)
        self.handles = Handles(
            store, contents, lineage, inodes, resolver, edited, opened, flusher, queue, freshness, access
        )

    def add_hidden(self, name: str, node: Node) -> None:
        """Give the root a name that can be looked up and is not listed."""
        self._hidden[name] = node

    def start(self) -> None:
        """Recover what an earlier daemon left, and begin the background work."""
        if not self.options.read_only:
            recover = functools.partial(
                recover_spools, self._store, self._spool, self._queue, self._losses, self._holders
            )
            recover()
            self._repeat(5, recover)  # the daemon before may still have been shutting down
            self._repeat(1, UnattendedCollector(self._store))
            self._repeat(1, self._holders.tend)
        self._repeat(WATCH_SECONDS, lambda: self._freshness.watch(self._deleted.has_readers()))
        self._repeat(1, self._flusher.save_background_files)
        self._repeat(1, self._deleted.keep_readable)
        self._repeat(0.5, self._spool.sweep_if_due)
        self._repeat(1, self._queue.sync_journal)

    def flush(self) -> None:
        """Return when all that has been closed is in the store."""
        try:
            self._flusher.save_background_files(now=True)
        except OSError as error:
            raise CkptfsError(self._disk_message(error)) from error
        finally:
            self._queue.drain()
        self._losses.raise_and_clear()

    def latest(self, model: str) -> object:
        """The answer to `ckptfs latest`, from the store as it is now."""
        self._freshness.refresh()
        passed_over: list[str] = []
        return self._models.latest(self._queue.view, model, passed_over.append), passed_over

    def status(self) -> Status:
        self._freshness.refresh_if_old()
        store, queue = self._store, self._queue
        problems = [
            self._disk_problem(),
            queue.failure,
            self._freshness.problem,
            store.log.problem,
            queue.sync_error if queue.pending() else "",
            *(edited.problem for edited in self._edited.failed_to_queue()),
            *self._losses.messages(),
            *self._deleted.problems(),
        ]
        return Status(
            store=self.url,
            endpoint=store.backend.endpoint,
            commit=store.log.state.number,
            pending_changes=len(queue.pending()),
            pending_bytes=queue.pending_bytes,
            being_written=self._edited.being_written(),
            cache_bytes=store.cache.size,
            cache_limit=store.cache.limit,
            fetched_bytes=store.fetched_bytes,
            sent_bytes=self.sent_bytes(),
            errors=list(dict.fromkeys(str(problem) for problem in problems if problem)),
            missed_delta_bytes=store.sender.missed_delta_bytes,
        )

    def cache_seconds(self) -> float:
        """How long the kernel may keep a name or attributes that it is given now."""
        return self._freshness.cache_seconds

    def sent_bytes(self) -> int:
        return self._store.sender.sent_bytes

    def has_logged(self, error: CkptfsError) -> bool:
        """Whether this is the store's current failure, which is logged once and not for each request that meets it."""
        return error is self._queue.failure

    def statfs(self) -> os.statvfs_result:
        """The figures of the spool's disk. A store has no size, and the spool is what fills in an outage."""
        return self._spool.statfs()

    def close(self) -> None:
        """Stop at once. What `flush` has not stored stays in the spool."""
        self._closed.set()
        self._queue.close()
        if not self._queue.pending():
            wait([run_in_thread(self._holders.end_all)], _ENDING_HOLDS_SECONDS)
        self._store.close()

    def _repeat(self, seconds: float, job: Callable[[], object]) -> None:
        """Run a job at intervals until `close`. Each has its own thread, since any of them may wait out an outage."""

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

    def _disk_problem(self) -> str:
        """Why a save would fail on the local disk now, if it would."""
        if self.options.read_only:
            return ""
        try:
            try:
                self._spool.probe()
            except OSError as error:
                if is_full(error):
                    self._store.cache.clear()  # as a save would
                self._spool.probe()
        except OSError as error:
            return self._disk_message(error)
        return ""

    def _disk_message(self, error: OSError) -> str:
        return f"cannot write to the spool in {self._store.cache_dir}: {error.strerror}"

    def _models_root(self) -> Folder:
        """The folder models/, for which all external objects are listed."""
        self._freshness.list_external((), deep=True)
        return self._models.root(self._queue.view)

    def _root_child(self, name: str) -> Node | None:
        if name != "models":
            return self._hidden.get(name)
        # The bucket is listed only when models/ is entered, and not for `ls` of the mountpoint.
        mtime_ns = self._queue.view.mtime_ns
        return Folder(mtime_ns, lambda: self._models_root().names(), lambda name: self._models_root().child(name))
