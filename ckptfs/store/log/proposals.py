"""Changes that writers leave for whoever commits next, and the rule by which one may be taken.

Writers that each retry on one log make N squared requests, and a distant one never wins. So a writer that finds the log
busy stores its change as a proposal, and one commit carries many. Only a commit acknowledges a change.
"""

import secrets
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from ckptfs.errors import CkptfsError
from ckptfs.store.backends.interface import ROOT, Backend
from ckptfs.store.log import records
from ckptfs.store.log.edits import Edit, MakeDirectory, Mark, Move, SetAttributes
from ckptfs.store.log.entries import Directory, Entry, File, Path, Symlink, find, unpack_path, version_of
from ckptfs.store.log.holds import hold_of
from ckptfs.store.log.replay import Replay
from ckptfs.store.log.state import Commit, State, advance

PROPOSALS = f"{ROOT}proposals/"

_FETCHERS = 64
_MAX_BYTES = 32 << 20  # of the proposals in one commit
_ABANDONED_AFTER = 3600.0


class Proposal(Struct, frozen=True, forbid_unknown_fields=True):
    commit: Commit  # with the `number` and `parent` that it would have had
    until: float  # its writer's deadline, by the store's clock
    scope: tuple[bytes, ...] = ()  # the directories whose checkpoints its writer's decisions rest on


def key_for(proposal: Proposal) -> str:
    return f"{PROPOSALS}{proposal.commit.writer.hex()}-{proposal.commit.sequence}-{secrets.token_hex(4)}"


def stands(proposal: Proposal, replay: Replay, state: State, now: float) -> bool:
    """Whether nothing that its writer relied on has changed between the state that it saw and `state`."""
    commit = proposal.commit
    base = replay.recent.get(commit.number - 1)
    if base is None or base.digest != commit.parent or now > proposal.until or replay.cleaned > base.number:
        return False
    if base.sequence_of(commit.writer) != state.sequence_of(commit.writer) or base.settings != state.settings:
        return False
    holds = {*(hold.id for hold in commit.holds), *commit.ended_holds, *(hold_of(pack.name) for pack in commit.packs)}
    if any(base.holds.get(each) is not state.holds.get(each) for each in holds):
        return False
    scope = ((find(base.root, path), find(state.root, path)) for path in map(unpack_path, proposal.scope))
    return all(_means_the_same(edit, base.root, state.root) for edit in commit.edits) and not any(
        _checkpoints_differ(*pair) for pair in scope
    )


def taking(proposals: Iterable[Proposal], commit: Commit, replay: Replay, state: State) -> Commit:
    """`commit`, which is next after `state`, with those of `proposals` that stand after it and one another."""
    parts = []
    after = None
    for proposal in proposals:
        after = after or advance(state, commit)
        if proposal.commit.is_ordinary and stands(proposal, replay, after, commit.time):
            parts.append(replace(proposal.commit, number=0, time=0.0, parent=b"", parent_outline=None, checked=None))
            after = advance(after, replace(parts[-1], number=commit.number, time=commit.time))
    return replace(commit, parts=tuple(parts))


class Inbox:
    """The proposals of other writers that this process has fetched."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._fetched: dict[str, Proposal | None] = {}

    def __iter__(self) -> Iterator[Proposal]:
        """Oldest first, so that no writer starves."""
        found = filter(None, self._fetched.values())
        return iter(sorted(found, key=lambda proposal: (proposal.commit.number, proposal.commit.time)))

    def fill(self, state: State, own: str = "") -> int:
        """Fetch those that are new and not committed in `state`, and return how many."""
        wanted, size, now = [], 0, self._backend.now()
        for item in sorted(self._backend.list(PROPOSALS), key=lambda item: item.modified):
            if item.modified < now - _ABANDONED_AFTER:
                self._backend.delete(item.key)
            elif item.key != own and size < _MAX_BYTES and not _is_committed(item.key, state):
                wanted.append(item.key)
                size += item.size
        known = {key: self._fetched[key] for key in wanted if key in self._fetched}
        new = [key for key in wanted if key not in known]
        with ThreadPoolExecutor(_FETCHERS) as pool:
            self._fetched = known | dict(zip(new, pool.map(self._fetch, new), strict=True))
        return len(new)

    def clear(self) -> None:
        self._fetched = {}

    def _fetch(self, key: str) -> Proposal | None:
        """One that cannot be read is left to its own writer."""
        with suppress(CkptfsError):
            return records.fetch(self._backend, key, Proposal)
        return None


def _is_committed(key: str, state: State) -> bool:
    try:
        writer, sequence, _ = key.removeprefix(PROPOSALS).split("-")
        return state.sequence_of(bytes.fromhex(writer)) >= int(sequence)
    except ValueError:
        return True  # it is no proposal


def _means_the_same(edit: Edit, before: Directory, now: Directory) -> bool:
    """Whether `edit` replaces, moves or removes in `now` just what it did in `before`."""
    if isinstance(edit, Mark):
        return True
    for path in map(unpack_path, (edit.path, edit.target) if isinstance(edit, Move) else (edit.path,)):
        old, new = find(before, path), find(now, path)
        if isinstance(edit, MakeDirectory):
            is_same = _in_the_way(old) is _in_the_way(new)
        elif isinstance(edit, SetAttributes) and isinstance(old, Directory):
            is_same = version_of(old) == version_of(new)
        else:
            is_same = old is new
        if not is_same or any(_in_the_way(find(before, up)) is not _in_the_way(find(now, up)) for up in _above(path)):
            return False
    return True


def _above(path: Path) -> Iterator[Path]:
    return (path[:depth] for depth in range(1, len(path)))


def _in_the_way(entry: Entry | None) -> Entry | None:
    """Missing directories are made, so only a file or a link where one is needed makes a difference."""
    return None if isinstance(entry, Directory) else entry


def _checkpoints_differ(old: Entry | None, new: Entry | None) -> bool:
    """Logs and the like do not count, or a job's own appends would void each of its prunes."""
    if old is new:
        return False
    if any(isinstance(each, Symlink) or (isinstance(each, File) and each.content.format) for each in (old, new)):
        return True
    before, after = (dict(each.children.items()) if isinstance(each, Directory) else {} for each in (old, new))
    return any(_checkpoints_differ(before.get(name), after.get(name)) for name in before.keys() | after.keys())
