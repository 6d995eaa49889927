"""The one way to change runs/: describe the change on a `Transaction`, and let `commit` store all of it or none.

    commit(store, lambda transaction: transaction.remove(path), scope=path)

Another machine may commit first. The change is then built again on the newer tree, so the function that builds it must
make its decisions from the transaction that it is given, and be safe to call more than once. In a busy store,
another writer may commit the change on a newer tree, provided that what it edits and the checkpoints in its scope are
still the same.
"""

import functools
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from ckptfs.store.data.upload import Upload
from ckptfs.store.external.overlay import with_marks
from ckptfs.store.log.chunk_index import Pack
from ckptfs.store.log.edits import Edit, MakeDirectory, Mark, Move, Put, Remove, apply
from ckptfs.store.log.entries import Content, Directory, File, Path, Symlink, pack_path
from ckptfs.store.log.holds import Hold
from ckptfs.store.log.settings import Settings, Value
from ckptfs.store.log.state import Commit, State
from ckptfs.store.store import ALREADY_LISTED, Scope, Store

T = TypeVar("T")


class Transaction:
    """The edits and uploads of one commit, and the tree as it will be after them."""

    def __init__(self, store: Store, state: State) -> None:
        self.state = state  # before the transaction
        self.own_root = state.root  # only the files that ckptfs stored, after the edits so far
        self.sequence = 0  # see `commit`
        self._store = store
        self._marks = state.marks
        self._external = store.external.root
        self._merged: Directory | None = None  # `root`, once it has been asked for and unless it is `own_root`
        self._edits: list[Edit] = []
        self._settings: dict[str, Value] = {}
        self._uploads: dict[Upload, None] = {}
        self._holds: list[Hold] = []
        self._held_packs: list[Pack] = []
        self._ended_holds: set[str] = set()

    @property
    def root(self) -> Directory:
        """runs/ as users see it, after the edits so far."""
        if self._merged is None and not self._external.is_empty:
            self._merged = self._store.overlay.merge(self.own_root, self._external, self._marks)
        return self._merged or self.own_root

    @property
    def settings(self) -> Settings:
        """The store's settings, after the changes so far."""
        return {**self.state.settings, **self._settings}

    def add(self, *edits: Edit) -> None:
        """Apply edits to `root`. An external object that one replaces or removes is hidden, and stays in the bucket."""
        for edit in edits:
            merged = self._merged
            self.add_own(*with_marks(self.own_root, self._external, self._marks, edit))
            self._merged = merged and apply(merged, edit)  # far cheaper than merging again

    def add_own(self, *edits: Edit) -> None:
        """Apply edits to `own_root`, exactly as they are. This is for writers that keep a record of their own files."""
        for edit in map(self._store.provisional.resolve_edit, edits):
            self.own_root, self._merged = apply(self.own_root, edit), None
            if isinstance(edit, Mark):
                self._marks = self._marks.adding(edit)
            self._edits.append(edit)

    def put(self, path: Path, entry: File | Symlink) -> None:
        self.add(Put(pack_path(path), time.time_ns(), entry))

    def make_directory(self, path: Path) -> None:
        self.add(MakeDirectory(pack_path(path), time.time_ns()))

    def move(self, source: Path, target: Path) -> None:
        self.add(Move(pack_path(source), time.time_ns(), pack_path(target)))

    def remove(self, *paths: Path) -> None:
        """Remove files, or directories with all that is in them."""
        self.add(*(Remove(pack_path(path), time.time_ns()) for path in paths))

    def configure(self, key: str, value: Value) -> None:
        """Set one of the store's settings. The catalog goes by it only after the commit."""
        self._settings[key] = value

    @functools.cached_property
    def upload(self) -> Upload:
        """Takes the chunks that are sent while the transaction is being built."""
        self.include(upload := self._store.upload())
        return upload

    def include(self, upload: Upload) -> None:
        """Commit the chunks of `upload` with the edits."""
        self._uploads[upload] = None

    def reuse(self, content: Content) -> bool:
        """Return whether the store has all chunks of `content`, and have the commit check that it still does.

        Call it for a file that may not be in the tree any more, whose chunks the collector can take at any time.
        """
        content = self._store.provisional.resolve(content)
        was_uploaded = bool(content.pieces or content.key or not content.size)
        return was_uploaded and all(map(self.upload.reuse, self._store.digests(content)))

    def hold(self, hold: Hold, packs: Sequence[Pack] = ()) -> None:
        """Begin, extend or renew a hold, and commit `packs` under it."""
        self._holds.append(hold)
        self._held_packs += packs

    def end_holds(self, *ids: str) -> None:
        """End those of these holds that still stand."""
        self._ended_holds.update(each for each in ids if each in self.state.holds)

    def finish(self) -> Commit | None:
        """Wait for the uploads, and return the commit if there is anything to commit. Raises Stale."""
        if not (self._edits or self._settings or self.sequence or self._holds or self._ended_holds):
            return None
        for upload in self._uploads:
            upload.finish()
        for upload in self._uploads:
            upload.recheck(self.state)
        packs = (*self._held_packs, *(pack for upload in self._uploads for pack in upload.packs))
        holds, ended = tuple(self._holds), tuple(self._ended_holds)
        return Commit(
            sequence=self.sequence or 1,
            packs=packs,
            edits=tuple(self._edits),
            holds=holds,
            ended_holds=ended,
            settings=dict(self._settings),
        )


def commit(
    store: Store,
    build: Callable[[Transaction], T],
    scope: Path | Scope = ALREADY_LISTED,
    uploads: Sequence[Upload] = (),
    writer: bytes | None = None,
) -> T:
    """Commit what `build` does to a transaction on the newest tree, and return what its last call returned.

    `build` may raise to call the change off. `scope` is the part of runs/ that it looks at, as in `Store.runs`.
    `uploads` have the chunks of the files that it puts. If the collector has taken any of those, this raises Stale.

    A `writer` is the name of a journal whose changes may be replayed after a crash. Its `build` sets the transaction's
    `sequence`, which is committed even with no edits, and tells from `state.sequence_of` what is committed already.
    """
    result: T

    def plan(state: State) -> Commit | None:
        nonlocal result
        transaction = Transaction(store, state)
        for upload in uploads:
            transaction.include(upload)
        result = build(transaction)
        return transaction.finish()

    store.list_external(scope)
    # On an outdated tree, `build` could wrongly find nothing to do. Where there is sure to be a commit, an outdated
    # tree only loses the race for it, so the request is saved.
    if not (writer or any(upload.packs for upload in uploads)):
        store.log.refresh()
    trees = scope.trees if isinstance(scope, Scope) else [scope]
    store.append(plan, writer, scope=[pack_path(path) for path in trees])
    return result
