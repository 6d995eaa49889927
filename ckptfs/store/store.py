"""An open store: its log, its chunks, and the way to commit to it."""

import copy
import dataclasses
import itertools
import math
import os
import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future

from ckptfs.errors import Damaged, Refused, StoreError, UsageError
from ckptfs.store import format_file
from ckptfs.store.backends.connecting import connect
from ckptfs.store.backends.interface import DEFAULT_DEADLINE, Backend
from ckptfs.store.data.cache import DEFAULT_CACHE_SIZE, Cache
from ckptfs.store.data.chunks import ChunkLoader, UncachedChunks
from ckptfs.store.data.codec import SMALL
from ckptfs.store.data.fetches import Fetches
from ckptfs.store.data.file_reader import FileReader
from ckptfs.store.data.pieces import PieceList, read_pieces
from ckptfs.store.data.provisional import ProvisionalVersions
from ckptfs.store.data.upload import Sender, Upload
from ckptfs.store.external.blocks import ExternalBlocks, ObjectBlocks, blocks_of
from ckptfs.store.external.lister import ExternalTree
from ckptfs.store.external.overlay import Overlay
from ckptfs.store.log import server_check, settings
from ckptfs.store.log.commit_log import CommitLog
from ckptfs.store.log.edits import Edit
from ckptfs.store.log.entries import Content, Directory, Path, Piece
from ckptfs.store.log.state import Commit, State
from ckptfs.system.cores import CORES
from ckptfs.system.memo import Memo
from ckptfs.system.paths import default_cache_dir, refuse_inside
from ckptfs.system.threads import run_in_thread

_TRUSTED_SECONDS = 1.0
_SERVER_TRUSTED_SECONDS = 600.0  # a server can be replaced, or given a second pool
_DOWNLOADS = 6  # beside the threads that are decoding
_CACHED_PIECES = 250_000


@dataclasses.dataclass(frozen=True)
class Scope:
    """The part of runs/ that a caller is going to look at.

    The log gives the whole tree of ckptfs's own files at once, but external objects have to be listed, which is slow in
    a large bucket. Outside the scope, a tree has only those that happen to have been listed before.
    """

    trees: Collection[Path] = ()  # these paths and everything below them
    directories: Collection[Path] = ()  # only the entries directly in these


ALREADY_LISTED = Scope()


def open_store(
    store: str,
    endpoint: str | None = None,
    *,
    cache_dir: str | None = None,
    cache_size: int = DEFAULT_CACHE_SIZE,
    deadline: float = DEFAULT_DEADLINE,
) -> "Store":
    """Open `s3://bucket/prefix` or a directory. Nothing is written to it before the first upload or commit."""
    backend = connect(store, endpoint, deadline)
    cache_dir = os.path.abspath(cache_dir or default_cache_dir())
    refuse_inside(backend.url, cache_dir, "its cache")
    try:
        cache = Cache(os.path.join(cache_dir, "chunks"), cache_size)
    except OSError as error:
        raise UsageError(f"cannot use the cache {cache_dir}: {error.strerror}; choose another --cache-dir") from error
    opened = Store(backend, cache, cache_dir)
    place = {"store": backend.url, "endpoint": endpoint, "deadline": deadline}
    opened.opened_with = {**place, "cache_dir": cache_dir, "cache_size": cache_size}
    return opened


class Store:
    """Gives access to one store: `runs` reads the tree, `open` reads a file, and `writing.transaction` changes both."""

    def __init__(self, backend: Backend, cache: Cache, cache_dir: str) -> None:
        self.backend = backend
        self.cache = cache
        self.cache_dir = cache_dir
        self.opened_with: dict[str, object] = {}  # what another process gives `open_store` for the same
        self._marker = format_file.read(backend)
        self._identified = time.monotonic()
        self.log = CommitLog(backend, cache)
        self._fetches = Fetches(_DOWNLOADS + CORES)
        self.chunks = ChunkLoader(backend, self.log, cache, self._fetches)
        self.sender = Sender(backend, self.log, cache, self.prepare_to_write)
        self.external = ExternalTree(backend, lambda: self.log.state)
        self.external_blocks = ExternalBlocks(backend, cache, self._fetches, self.external.expire)
        self.overlay = Overlay()
        self.provisional = ProvisionalVersions()
        self.prepared = False
        self._server_checked = -math.inf
        self._preparing: Future[None] | None = None
        self._lock = threading.Lock()
        self._piece_lists = Memo(_CACHED_PIECES)

    @property
    def id(self) -> str:
        """The store's random identity, or an empty string if nothing was ever written to it."""
        return self._marker.id

    @property
    def exists(self) -> bool:
        """Also true of a store that has lost its format.json, which the next write makes again."""
        return bool(self.id or self.log.state.number)

    @property
    def fetched_bytes(self) -> int:
        return self.chunks.fetched_bytes + self.external_blocks.fetched_bytes

    def prepare_to_write(self) -> None:
        """Check that the store will keep what is written, and create it if it is new."""
        if not self.prepared or time.monotonic() - self._identified > _TRUSTED_SECONDS:
            if error := self.start_preparing().exception():
                raise copy.copy(error)  # the attempt is kept, and must not keep its callers' frames
        else:
            self.expect_write()

    def expect_write(self) -> None:
        """Start the checks of `prepare_to_write` in the background, so that a coming write need not wait for them."""
        if not self.prepared or time.monotonic() - self._identified > _TRUSTED_SECONDS / 2:
            self.start_preparing()

    def start_preparing(self) -> Future[None]:
        """Start the checks. Concurrent callers share one attempt, so that in an outage none waits for two timeouts."""
        with self._lock:
            if self._preparing is None or self._preparing.done():
                self._preparing = run_in_thread(self._prepare)
            return self._preparing

    def _prepare(self) -> None:
        began, audit = time.monotonic(), run_in_thread(self.log.audit)
        # A commit to a store that was emptied would be left there, and name chunks that are gone.
        if self.prepared or began - self._identified > _TRUSTED_SECONDS:
            found = format_file.read(self.backend, self._marker) if self.id else self._marker
            if found.id != self.id:
                self._identified = -math.inf
                raise Refused(f"{self.backend.url} was emptied or replaced while it was open: restore or reopen it")
            self._marker, self._identified = found, time.monotonic()
        try:
            if began - self._server_checked > _SERVER_TRUSTED_SECONDS:
                self._check_server(began)
            audit.result()
        except StoreError:
            self._identified = -math.inf
            raise
        if not self.id:
            self._marker = format_file.create(self.backend)
        self.prepared = True

    def _check_server(self, began: float) -> None:
        """The race test is left out if the log shows that another writer has just made it."""
        endpoint, now = server_check.endpoint_of(self.backend), self.backend.now()
        passed = self.log.replay.checked.get(endpoint, -math.inf)
        race = abs(now - passed) > _SERVER_TRUSTED_SECONDS / 2
        server_check.check(self.backend, race)
        self._server_checked, self.log.server_checked = began, (endpoint, now if race else passed)

    def runs(self, scope: Path | Scope = (), *, newest: bool = False) -> Directory:
        """Return runs/ as users see it, complete within `scope`. A path stands for all that is at or below it.

        With `newest` it has every commit that was made before this call; otherwise, those that the log has seen.
        """
        if newest:
            listing = run_in_thread(lambda: self.list_external(scope))
            state = self.log.refresh()
            listing.result()
        else:
            self.list_external(scope)
            state = self.log.state
        return self.overlay.merge(state.root, self.external.root, state.marks)

    def list_external(self, scope: Path | Scope) -> None:
        """List the external objects in `scope`, unless that was done moments ago."""
        scope = scope if isinstance(scope, Scope) else Scope(trees=[scope])
        for path in scope.trees:
            self.external.look(path, deep=True)
        for path in scope.directories:
            self.external.look(path)

    def open(self, content: Content, once: bool = False) -> FileReader:
        """Open a file for reading. `once` keeps its bytes out of the cache, for a caller that announces its ranges."""
        packed = UncachedChunks(self.chunks) if once else self.chunks
        chunks = ObjectBlocks(self.external_blocks, content) if content.key else packed
        return FileReader(chunks, self._fetches, content.size, lambda: self.pieces(content))

    def expect_read(self, content: Content) -> None:
        """Start to fetch what any first read needs: a small file, or a large one's list of pieces."""
        content = self.provisional.resolve(content)
        if not content.key and (content.indirect or content.size <= SMALL):
            self.chunks.prefetch(piece.digest for piece in content.pieces if piece.digest)

    def pieces(self, content: Content) -> PieceList:
        """Return the pieces that make up a file, in order. This may fetch their list from the store."""
        content = self.provisional.resolve(content)

        def load() -> PieceList:
            return blocks_of(content) if content.key else read_pieces(self.chunks, content)

        if not (content.indirect or content.key):
            return load()
        return self._piece_lists.get(content.id, load, lambda found: len(found.starts) + 4)

    def digests(self, content: Content, once: bool = False) -> Iterator[bytes]:
        """Return the digest of every chunk that `content` needs, except the bases of deltas.

        `once` keeps its list of pieces out of memory, for a caller that goes through all files.
        """
        content = self.provisional.resolve(content)
        listed: Sequence[Piece] = ()
        if content.indirect:
            listed = (read_pieces(self.chunks, content) if once else self.pieces(content)).pieces
            self.chunks.forget(piece.digest for piece in content.pieces if once)
        return (piece.digest for piece in itertools.chain(content.pieces, content.layout, listed) if piece.digest)

    def is_whole(self, content: Content) -> bool:
        """Return whether every chunk of `content` has a copy that `verify` has not found damaged."""
        try:
            return all(self.log.index.sound(digest) for digest in self.digests(content))
        except Damaged:
            return False

    def is_damaged(self, content: Content) -> bool:
        """Return whether `verify` has recorded damage to `content`. This is free in a store with no recorded damage."""
        return bool(self.log.index.damaged) and not self.is_whole(content)

    def upload(self) -> Upload:
        return Upload(self.sender)

    def commit(self, plan: Callable[[State], Sequence[Edit]]) -> State:
        """Commit the edits that `plan` makes of the newest state, exactly as they are.

        This is for the store's own bookkeeping. Changes to users' files go through `writing.transaction`.
        """
        self.log.refresh()
        return self.append(lambda state: Commit(sequence=1, edits=tuple(edits)) if (edits := plan(state)) else None)

    def append(
        self,
        plan: Callable[[State], Commit | None],
        writer: bytes | None = None,
        asked: bool = True,
        scope: Sequence[bytes] | None = None,
    ) -> State:
        """Add the commit that `plan` returns to the log, calling it again after each lost race.

        A store is upgraded to the newest format only by a change that a user has `asked` for. With a `scope`, another
        writer may commit the change: see `CommitLog.append`.
        """
        self.prepare_to_write()
        return self.log.append(writer or secrets.token_bytes(12), plan, lambda: asked and self.upgrade(), scope)

    def upgrade(self) -> bool:
        """Mark the store as being in the newest format. Call it before the first commit in that format."""
        if not self._marker.is_current:
            self._marker = format_file.upgrade(self.backend, self._marker)
        return True

    def configure(self, key: str, value: settings.Value | None) -> None:
        """Set one of the store's settings for every machine, or with None go back to its default."""

        def plan(state: State) -> Commit | None:
            return Commit(sequence=1, settings={key: value}) if state.settings.get(key) != value else None

        if plan(self.log.refresh()):
            self.append(plan)

    def close(self) -> None:
        self._fetches.close()
        self.chunks.close()
        self.log.close()
        self.sender.encoders.shutdown(wait=False)
        self.sender.connections.shutdown(wait=False)
