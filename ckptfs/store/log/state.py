"""A commit, and the state that the commits up to it add up to."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec import Struct
from msgspec.structs import replace
from rpds import HashTrieMap, List

from ckptfs.store.log.chunk_index import Pack
from ckptfs.store.log.edits import Edit, Mark, Move, Remove, apply
from ckptfs.store.log.entries import Content, Directory, Entry, File, Path, pack_path, walk
from ckptfs.store.log.holds import Hold, Holds, changed
from ckptfs.store.log.marks import NO_MARKS, Marks
from ckptfs.store.log.settings import Settings, Value

_MAX_WRITERS = 10_000
_OUTLINED_PATHS = 10


class Outline(Struct, frozen=True, array_like=True):
    """What a commit did. The next commit repeats it, so that a lost one can be named."""

    time: float = 0.0
    author: str = ""
    paths: tuple[bytes, ...] = ()
    more_paths: int = 0


class Repair(Struct, frozen=True, array_like=True):
    """Accepts the breaks in the log before it, so that writing can go on."""

    broken: frozenset[int]  # every commit that is missing, damaged or replaced
    skipped: frozenset[int]  # those that the state was made without, and which stay out if they come back
    epoch: int  # above any that a lost commit can have begun


class Commit(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    number: int = 0
    time: float = 0.0  # by the store's clock
    # Who wrote it, and how far into that writer's work it reaches: this settles a lost reply or a replay.
    writer: bytes = b""
    sequence: int = 0
    packs: tuple[Pack, ...] = ()
    edits: tuple[Edit, ...] = ()
    # The collector's part.
    forget_before: float | None = None
    dropped_packs: tuple[str, ...] = ()
    raise_epoch: bool = False
    # What `verify` found: replaces the earlier list of (digest, pack).
    damaged: frozenset[tuple[bytes, str]] | None = None
    # Format 2. Every such commit has a host, which format 1 refuses to read.
    host: str = ""
    user: str = ""
    parent: bytes = b""  # the hash of the commit before
    parent_outline: Outline | None = None
    settings: dict[str, Value | None] = {}  # None goes back to the default
    repair: Repair | None = None
    holds: tuple[Hold, ...] = ()
    ended_holds: tuple[str, ...] = ()
    parts: "tuple[Commit, ...]" = ()  # other writers' proposals, which apply after its own edits
    checked: tuple[bytes, float] | None = None  # the hash of its writer's endpoint, and when that passed the race test

    @property
    def is_ordinary(self) -> bool:
        """Whether it only adds chunks and edits, and so cannot undermine what another writer has planned."""
        takes_chunks = self.dropped_packs or self.raise_epoch or self.damaged is not None
        return not (takes_chunks or self.repair or self.forget_before is not None)

    @property
    def author(self) -> str:
        return self.host and f"{self.user}@{self.host}"


class Retired(Struct, frozen=True, array_like=True):
    """A file that was replaced or deleted, and can still be restored."""

    path: bytes
    file: File
    until: float
    removed_by: str = ""


@dataclass(frozen=True)
class State:
    number: int = 0
    time: float = 0.0
    epoch: int = 0
    collected: float = 0.0  # when the collector last committed
    root: Directory = field(default_factory=Directory)
    history: "List[Retired]" = field(default_factory=List)  # newest first
    writers: "HashTrieMap[bytes, tuple[int, int]]" = field(default_factory=HashTrieMap)  # last commit, last sequence
    marks: Marks = NO_MARKS
    digest: bytes = b""  # of the last commit, if known
    outline: Outline = field(default_factory=Outline)  # of the last commit
    settings: Settings = field(default_factory=dict)
    repaired: float = 0.0  # when the log was last repaired
    broken: frozenset[int] = frozenset()  # the commits whose loss a repair has accepted
    holds: Holds = field(default_factory=HashTrieMap)

    @property
    def is_chained(self) -> bool:
        """Whether the log has reached format 2."""
        return bool(self.outline.author)

    def accepts(self, lost: Iterable[int]) -> bool:
        return all(number in self.broken for number in lost)

    def sequence_of(self, writer: bytes) -> int:
        return self.writers.get(writer, (0, 0))[1]


def contents_of(file: File) -> list[Content]:
    return [file.content, file.last_whole] if file.last_whole else [file.content]


def advance(state: State, commit: Commit, digest: bytes = b"") -> State:
    """The state after a commit: its own changes, and then those of its parts."""
    root, history, collected, marks, now = state.root, state.history, state.collected, state.marks, commit.time
    writers, settings, holds = state.writers, state.settings, state.holds
    if commit.forget_before is not None:
        history = List([retired for retired in history if retired.until >= commit.forget_before])
        collected = now

    def retire(path: Path, entry: Entry) -> None:
        nonlocal history
        for below, file in walk(entry, path):
            if isinstance(file, File) and (removed or file.content.size or file.last_whole):
                history = history.push_front(Retired(pack_path(below), file, now, author))

    for part in (commit, *commit.parts):
        author = part.author
        for edit in part.edits:
            # An empty file may be a marker; one that is replaced was only a beginning.
            removed = isinstance(edit, Remove)
            root = apply(root, edit, now, author, retire)
            if isinstance(edit, Mark):
                marks = marks.adding(replace(edit, at_ns=int(now * 1e9), author=author))
        writers = writers.insert(part.writer, (commit.number, part.sequence))
        holds = changed(holds, part.holds, part.ended_holds, now)
        if part.settings:
            settings = {key: value for key, value in {**settings, **part.settings}.items() if value is not None}
    if len(writers) > 2 * _MAX_WRITERS:
        writers = HashTrieMap(sorted(writers.items(), key=lambda item: item[1])[-_MAX_WRITERS:])
    epoch, repaired, broken = state.epoch + commit.raise_epoch, state.repaired, state.broken
    if commit.repair:
        epoch, repaired, broken = commit.repair.epoch, now, broken | commit.repair.broken
    tree = root, history, writers, marks
    return State(
        commit.number, now, epoch, collected, *tree, digest, _outline(commit), settings, repaired, broken, holds
    )


def _outline(commit: Commit) -> Outline:
    edits = (edit for each in (commit, *commit.parts) for edit in each.edits)
    touched = ((edit.path, edit.target) if isinstance(edit, Move) else (edit.path,) for edit in edits)
    paths = tuple(dict.fromkeys(path for each in touched for path in each))
    return Outline(commit.time, commit.author, paths[:_OUTLINED_PATHS], max(len(paths) - _OUTLINED_PATHS, 0))
