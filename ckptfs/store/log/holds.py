"""Holds: records that keep chunks from the collector while no file names them. No listing shows them."""

from collections.abc import Iterable, Iterator
from typing import TypeAlias

from msgspec import Struct
from rpds import HashTrieMap

from ckptfs.store.log.records import DIGEST_SIZE

ID_DIGITS = 16
MAX_IDLE_SECONDS = 7 * 86400.0


class Hold(Struct, frozen=True, array_like=True):
    """In a commit, this begins or renews the hold and adds `chunks` to it. An id that has ended is never used again."""

    id: str
    owner: str = ""  # the spool whose next daemon may end it
    chunks: tuple[bytes, ...] = ()  # each is digests, end to end
    renewed: float = 0.0  # the time of its last commit; 0 in a commit


Holds: TypeAlias = "HashTrieMap[str, Hold]"


def changed(holds: Holds, renewed: Iterable[Hold], ended: Iterable[str], now: float) -> Holds:
    """Return the holds as they are after a commit."""
    for hold in renewed:
        before = holds[hold.id].chunks if hold.id in holds else ()
        holds = holds.insert(hold.id, Hold(hold.id, hold.owner, before + hold.chunks, now))
    for name in ended:
        holds = holds.discard(name)
    return holds


def held_digests(holds: Holds) -> Iterator[bytes]:
    """Return the chunks that the collector must keep, with their bases. The store may lack some of them."""
    for digests in (digests for hold in holds.values() for digests in hold.chunks):
        yield from (digests[start : start + DIGEST_SIZE] for start in range(0, len(digests), DIGEST_SIZE))


def is_held_pack(holds: Holds, pack: str) -> bool:
    """Return whether a pack was sent under a hold that stands. It may then be committed in any epoch."""
    return hold_of(pack) in holds


def hold_of(pack: str) -> str:
    """Return the id of the hold that a pack was sent under, if it was sent under one."""
    return pack.partition("-")[2][:ID_DIGITS]


def idle(holds: Holds, now: float) -> tuple[str, ...]:
    return tuple(hold.id for hold in holds.values() if now - hold.renewed > MAX_IDLE_SECONDS)
