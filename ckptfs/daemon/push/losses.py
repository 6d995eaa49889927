"""Finding the synced files that the store has lost or has damaged, so that they are sent again."""

import logging
import time
from concurrent.futures import Future
from contextlib import suppress

from ckptfs.daemon.ledger import Ledger, SyncedFile
from ckptfs.errors import StoreError
from ckptfs.store.log.entries import Entry, File, Path, find, unpack_path
from ckptfs.store.store import Store
from ckptfs.system.threads import run_in_thread

log = logging.getLogger(__name__)

_LOOK_SECONDS = 10.0
_LOOK_DEADLINE = 2.0  # an outage must not hold up a sync that has nothing to send


class LossFinder:
    """Keeps a push's ledger true to the store."""

    def __init__(self, store: Store, ledger: Ledger) -> None:
        self._store, self._ledger = store, ledger
        self._damaged: object = None  # the store's list of damage at the last search that ended
        self._looking: Future[None] | None = None
        self._looked = time.monotonic()

    def look(self) -> None:
        """Catch up with the log, if the store answers soon."""
        with suppress(StoreError):
            self._store.log.refresh(_LOOK_DEADLINE)

    def find(self) -> list[Path]:
        """Return the files that are newly lost or damaged, and drop the records of the lost. Raises BrokenLog."""
        store, ledger = self._store, self._ledger
        if store.log.problem:
            store.log.refresh()  # it may have been mended
        if problem := store.log.problem:
            raise problem
        if time.monotonic() - self._looked > _LOOK_SECONDS and (not self._looking or self._looking.done()):
            self._looked, self._looking = time.monotonic(), run_in_thread(self.look)
        damaged = store.log.index.damaged
        if not ledger.review() and damaged is self._damaged:
            return []
        self._damaged, state = None, store.log.state  # so that a failure leads to another try
        records = ledger.records()
        doubted = {path: record.version for path, record in records.items() if record.doubted}
        retired = ((unpack_path(old.path), old.file) for old in (state.history if doubted else ()))
        sound = {path for path, file in retired if path in doubted and doubted[path].matches(file)}
        sound.update(path for path, version in doubted.items() if version.matches(find(state.root, path)))
        lost = doubted.keys() - sound
        ours = (path for path, record in records.items() if record.version.matches(find(state.root, path)))
        harmed = [path for path in ours if is_damaged(store, find(state.root, path))]
        ledger.write({path: SyncedFile(doubted[path]) for path in sound}, lost)
        if count := len(lost) + len(harmed):
            log.warning("the store has lost or damaged %d of the synced files; sending those that are here", count)
        self._damaged = damaged
        return [*lost, *harmed]


def is_damaged(store: Store, entry: Entry | None) -> bool:
    """Whether a stored file lacks a chunk, which `verify` has found damaged or which went with a lost commit."""
    may_be = store.log.index.damaged or store.log.state.repaired
    return bool(may_be) and isinstance(entry, File) and not store.is_whole(entry.content)
