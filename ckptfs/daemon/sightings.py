"""Where the log stood when a file was synced. That tells a file which the store has lost from one that was removed."""

from collections.abc import Set
from typing import NamedTuple

from ckptfs.store.log.follower import LogFollower
from ckptfs.store.log.replay import Head


class Sighting(NamedTuple):
    """A commit by which a file was stored."""

    number: int
    digest: bytes
    after: int  # the commit that stored it came after this one
    repaired: float  # the log's last repair at the time


def in_doubt(log: LogFollower, sightings: Set[Sighting]) -> set[Sighting]:
    """Return the sightings that may rest on a commit which the store has lost. All must be of one history."""
    replay, lost = log.replay, set()
    for head in sorted({Head(each.number, each.digest) for each in sightings}, reverse=True):
        if head[:2] == replay.head[:2] or (head.number <= replay.head.number and log.keeps(head, replay)):
            break  # so are those before it, except where the log is broken
        lost.add(head)
    state, breaks = replay.state, replay.breaks

    def spans_a_break(it: Sighting) -> bool:
        accepted = state.broken if it.repaired != state.repaired else ()
        return any(it.after < number <= it.number for number in accepted) or any(
            it.after < each.last and each.first <= it.number for each in breaks
        )

    return {each for each in sightings if Head(each.number, each.digest) in lost or spans_a_break(each)}
