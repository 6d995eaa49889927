"""Keeping a save's chunks in the store under a hold, so that no collector takes them before the save is published."""

import secrets
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress

from ckptfs.errors import CkptfsError, StoreError
from ckptfs.store.data.peaks import Peaks
from ckptfs.store.data.upload import Upload
from ckptfs.store.log.holds import ID_DIGITS, Hold
from ckptfs.store.store import Store
from ckptfs.system.threads import run_in_thread
from ckptfs.writing.transaction import Transaction, commit

LONG_SECONDS = 10.0  # a save that has been sending for this long is worth a commit
_RENEWAL_SECONDS = 86400.0
_PATIENCE_SECONDS = 2.0  # limited, since a pack may be sent while the commit that the hold's waits for is being built


class Holder:
    """One save's hold. It costs nothing unless the save is long, meets a collector, or calls `secure`."""

    def __init__(self, store: Store, owner: str = "") -> None:
        self.store = store
        self.ids: list[str] = []  # of all that it has tried to begin
        self.peaks: dict[tuple[bytes, int], Peaks | None] = {}  # of all its uploads
        self._owner = owner
        self._id = ""  # once a commit has shown it
        self._held: set[bytes] = set()
        self._committing = threading.Lock()
        self._guarding = threading.Lock()
        self._guard_at: float | None = None
        self._first_epoch = 0
        self._patient_until = 0.0
        self._jobs: list[Future[str | None]] = []

    def upload(self) -> Upload:
        """Return an upload that begins the hold by itself when that is due."""
        upload = Upload(self.store.sender, self._before_pack)
        upload.peaks = self.peaks
        return upload

    def secure(self, upload: Upload) -> None:
        """Commit and hold what `upload` has stored or reused, except what the collector has taken already.

        Afterwards, each of its chunks that the index has is safe. The upload must not be part of another commit.
        """
        self._commit(upload, even_if_sealed=True)

    def keep(self, digests: Iterable[bytes]) -> None:
        """Hold chunks that are in the store."""
        upload = self.upload()
        for digest in digests:
            upload.reuse(digest)
        self.secure(upload)

    def renew_if_due(self) -> None:
        hold = self.store.log.state.holds.get(self._id)
        if self._held and (not hold or self.store.backend.now() - hold.renewed > _RENEWAL_SECONDS):
            self.secure(self.upload())

    def start(self, job: Callable[[], str | None]) -> Future[str | None]:
        """Run a job that commits under the hold in the background, where `wait` finds it. It may return a problem."""
        with self._guarding:
            self._jobs = [*(each for each in self._jobs if not each.done()), started := run_in_thread(job)]
        return started

    def wait(self) -> None:
        """Return when the jobs that are running have ended. Raises if one fails, which has taken the deadline."""
        for job in [job for job in self._jobs if not job.done()]:
            if problem := job.result():
                raise StoreError(problem)

    def end(self) -> None:
        """End the hold of a save that is given up. If the store fails, the collector ends it a week later."""
        with suppress(CkptfsError):
            self.wait()
            end_holds(self.store, self.ids)

    @contextmanager
    def ending_on_failure(self) -> Iterator[None]:
        """End the hold if the block raises, unless that would mean another wait for a store that has just failed."""
        try:
            yield
        except StoreError:
            raise
        except Exception:
            self.end()
            raise

    def _before_pack(self, upload: Upload) -> str:
        """Return the hold's id if it stands. Begin or renew it in the background if that is due."""
        state, now = self.store.log.state, time.monotonic()
        hold = state.holds.get(self._id)
        with self._guarding:
            if self._guard_at is None:
                self._guard_at, self._first_epoch = now + LONG_SECONDS, state.epoch
            if hold:
                is_due = now >= self._guard_at and self.store.backend.now() - hold.renewed > _RENEWAL_SECONDS
            else:
                is_crossed = state.epoch != self._first_epoch
                is_due = now >= self._guard_at or is_crossed
                self._patient_until = now + _PATIENCE_SECONDS if is_crossed else self._patient_until
            if is_due:
                self._guard_at, self._first_epoch = now + LONG_SECONDS, state.epoch
        if is_due:
            self.start(lambda: self._commit(upload, even_if_sealed=False))
        if not hold and now < self._patient_until:  # a collector is about, and would take what is sent meanwhile
            wait(self._jobs, self._patient_until - now)
            hold = self.store.log.state.holds.get(self._id)
        return hold.id if hold else ""

    def _commit(self, upload: Upload, even_if_sealed: bool) -> None:
        with self._committing:
            packs, digests = upload.hand_over(even_if_sealed)
            # An id that has ended must not come back, since the collector may have swept the packs that bear it.
            self.ids.append(fresh := secrets.token_hex(ID_DIGITS // 2))

            def build(transaction: Transaction) -> None:
                stands = self._id in transaction.state.holds
                chunks = b"".join(digests - self._held if stands else digests | self._held)
                hold = Hold(self._id if stands else fresh, self._owner, (chunks,) if chunks else ())
                transaction.hold(hold, [pack for pack in packs if upload.may_commit(pack, transaction.state)])

            commit(self.store, build)
            if fresh in self.store.log.state.holds:
                self._id = fresh
            else:
                self.ids.pop()
            self._held |= digests


class Holders:
    """A daemon's holds. Each is renewed while anything refers to its Holder, and ended afterwards."""

    def __init__(self, store: Store, owner: str) -> None:
        self._store = store
        self._owner = owner
        self._lock = threading.Lock()
        self._live = weakref.WeakSet[Holder]()
        self._inherited: dict[str, weakref.ref[object]] = {}

    def new(self) -> Holder:
        with self._lock:
            self._live.add(holder := Holder(self._store, self._owner))
        return holder

    def inherit(self, owner: str, user: object) -> None:
        """End the holds of a daemon that has died, once nothing refers to `user`."""
        self._inherited[owner] = weakref.ref(user)

    def tend(self) -> None:
        """Renew and end what is due. That takes no request if nothing is."""
        standing = self._store.log.state.holds.values()  # first, so that a hold that begins meanwhile is not unused
        with self._lock:
            live = list(self._live)
        used = {each for holder in live for each in list(holder.ids)}
        owners = {self._owner, *(owner for owner, user in self._inherited.copy().items() if user() is None)}
        end_holds(self._store, [hold.id for hold in standing if hold.owner in owners and hold.id not in used])
        for holder in live:
            holder.renew_if_due()

    def end_all(self) -> None:
        """End every hold, for a daemon that stops with nothing left to publish."""
        with self._lock:
            self._live.clear()
        owners = {self._owner, *self._inherited.copy()}
        end_holds(self._store, [hold.id for hold in self._store.log.state.holds.values() if hold.owner in owners])


def end_holds(store: Store, ids: list[str]) -> None:
    if any(each in store.log.state.holds for each in ids):
        commit(store, lambda transaction: transaction.end_holds(*ids))
