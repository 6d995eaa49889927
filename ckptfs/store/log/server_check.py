"""Whether a server will keep what is committed: it lets only one writer create a key, and expires nothing of ours."""

import functools
import secrets
from contextlib import suppress

from ckptfs.errors import Refused, StoreError
from ckptfs.store.backends.interface import ROOT, SCRATCH, Backend
from ckptfs.store.log.records import digest_of
from ckptfs.system.threads import run_in_thread

_RACERS = 4
# A MinIO with several pools lets a second writer win only now and then, so one that may be such is tried much harder.
_MANY_RACERS = 16
_MANY_RACES = 300


def endpoint_of(backend: Backend) -> bytes:
    return digest_of(backend.endpoint.encode())[:8]


def check(backend: Backend, race: bool) -> None:
    """Raise Refused if the server fails, or has ever failed for this store."""
    retention, record = (
        run_in_thread(backend.check_retention),
        run_in_thread(functools.partial(backend.get, _record(backend))),
    )
    winners, may_have_pools = _race(backend, _RACERS) if race else (1, False)
    retention.result()
    if record.result() is not None:
        raise _refusal(backend)
    if winners > 1 or (may_have_pools and any(_race(backend, _MANY_RACERS)[0] > 1 for _ in range(_MANY_RACES))):
        raise condemn(backend)


def condemn(backend: Backend) -> Refused:
    """Record that the server let two writers create one key, so that no later check passes by luck."""
    with suppress(StoreError):
        backend.put(_record(backend), [])
    return _refusal(backend)


def _race(backend: Backend, racers: int) -> tuple[int, bool]:
    """How many of `racers` created one key, and whether the server may have pools."""
    key = SCRATCH + secrets.token_hex(16)
    attempts = [run_in_thread(functools.partial(backend.create, key, b"")) for _ in range(racers)]
    winners = sum(attempt.result() for attempt in attempts)
    may_have_pools = backend.may_have_pools(key)
    for _ in range(max(winners, 1)):  # each pool has a copy
        backend.delete(key)
    return winners, may_have_pools


def _record(backend: Backend) -> str:
    """By endpoint, so that a copy of the store on another server starts with a clean record."""
    return f"{ROOT}unsafe/{endpoint_of(backend).hex()}"


def _refusal(backend: Backend) -> Refused:
    return Refused(
        f"{backend.endpoint or backend.url} ignores If-None-Match, at least when writers race, as a MinIO with several "
        "pools does. Machines could overwrite each other's commits: use another server, or mount with --read-only. "
        f"Once this one is mended, delete {backend.url}/{_record(backend)}"
    )
