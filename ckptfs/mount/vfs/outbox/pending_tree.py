"""The tree that this machine shows: the store's, with the queued changes applied."""

from collections.abc import Callable
from contextlib import suppress

from ckptfs.mount.vfs.outbox.batch_commit import uncommitted
from ckptfs.mount.vfs.outbox.journal import QueuedChange, Ticket
from ckptfs.store.external.overlay import Overlay, with_marks
from ckptfs.store.log.edits import Mark, Move, apply
from ckptfs.store.log.entries import Directory, Path, find, version_of
from ckptfs.store.log.marks import NO_MARKS, Marks
from ckptfs.store.log.state import State
from ckptfs.store.store import Store
from ckptfs.writing.conflicts import resolve


class PendingTree:
    """It is built again whenever the store has a new commit. The caller holds the queue's lock."""

    def __init__(self, store: Store, pending: Callable[[], list[Ticket]]) -> None:
        self._store = store
        self._pending = pending
        self._overlay = Overlay()
        self._built_on: State | None = None
        self._tree = (Directory(), NO_MARKS)

    def view(self) -> Directory:
        root, marks = self._current()
        return self._overlay.merge(root, self._store.external.root, marks)

    def own_view(self) -> Directory:
        return self._current()[0]

    def shows_external(self, path: Path) -> bool:
        root, marks = self._current()
        return find(self._overlay.merge(root, self._store.external.root, marks), path) is not find(root, path)

    def with_marks(self, change: QueuedChange) -> list[QueuedChange]:
        """The change, and the marks for the external objects that it affects, if it saw their current version."""
        edit, external = change.edit, self._store.external.root
        seen = change.seen_target if isinstance(edit, Move) else change.seen
        if not self._store.external.present or version_of(find(self.view(), change.destination)) != seen:
            return [change]
        root, marks = self._current()
        edits = with_marks(root, external, marks, edit, deep=False)
        return [change if each is edit else QueuedChange(each) for each in edits]

    def add(self, ticket: Ticket) -> None:
        """Apply a ticket that is about to join the pending ones."""
        self._tree = _applied(*self._current(), ticket)

    def invalidate(self) -> None:
        """Build the tree again at its next use, since pending tickets have changed."""
        self._built_on = None

    def _current(self) -> tuple[Directory, Marks]:
        state = self._store.log.state
        if self._built_on is not state:
            tree = state.root, state.marks
            for ticket in uncommitted(self._pending(), state):
                tree = _applied(*tree, ticket)
            self._built_on, self._tree = state, tree
        return self._tree


def _applied(root: Directory, marks: Marks, ticket: Ticket) -> tuple[Directory, Marks]:
    for change in ticket.changes:
        with suppress(OSError):
            if edit := resolve(root, change, ticket.delayed):
                root, marks = apply(root, edit), marks.adding(edit) if isinstance(edit, Mark) else marks
    return root, marks
