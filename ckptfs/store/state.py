"""A commit, and the state that the commits up to it add up to."""

from dataclasses import dataclass, field

from msgspec import Struct
from msgspec.structs import replace
from rpds import HashTrieMap, List

from ckptfs.store.chunk_index import Pack
from ckptfs.store.edits import Edit, Mark, Remove, apply
from ckptfs.store.entries import Content, Directory, Entry, File, Path, pack_path, walk
from ckptfs.store.marks import NO_MARKS, Marks

_MAX_WRITERS = 10_000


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


class Retired(Struct, frozen=True, array_like=True):
    """A file that was replaced or deleted, and can still be restored."""

    path: bytes
    file: File
    until: float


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

    def sequence_of(self, writer: bytes) -> int:
        return self.writers.get(writer, (0, 0))[1]


def contents_of(file: File) -> list[Content]:
    return [file.content, file.last_whole] if file.last_whole else [file.content]


def advance(state: State, commit: Commit) -> State:
    root, history, collected, marks = state.root, state.history, state.collected, state.marks
    if commit.forget_before is not None:
        history = List([retired for retired in history if retired.until >= commit.forget_before])
        collected = commit.time

    def retire(path: Path, entry: Entry) -> None:
        nonlocal history
        for below, file in walk(entry, path):
            if isinstance(file, File) and (removed or file.content.size or file.last_whole):
                history = history.push_front(Retired(pack_path(below), file, commit.time))

    for edit in commit.edits:
        removed = isinstance(edit, Remove)  # an empty file may be a marker; one that is replaced was only a beginning
        root = apply(root, edit, commit.time, retire)
        if isinstance(edit, Mark):
            marks = marks.adding(replace(edit, at_ns=int(commit.time * 1e9)))
    writers = state.writers.insert(commit.writer, (commit.number, commit.sequence))
    if len(writers) > 2 * _MAX_WRITERS:
        writers = HashTrieMap(sorted(writers.items(), key=lambda item: item[1])[-_MAX_WRITERS:])
    epoch = state.epoch + commit.raise_epoch
    return State(commit.number, commit.time, epoch, collected, root, history, writers, marks)
