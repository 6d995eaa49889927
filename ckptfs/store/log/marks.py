"""What the log says about external objects: which are hidden, and which have a mode, a time or a pin of their own."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from rpds import HashTrieMap

from ckptfs.store.log.edits import Mark
from ckptfs.store.log.entries import Path, unpack_path


@dataclass(frozen=True, eq=False)
class Marks:
    """The marks in one directory and below it. Like the tree, it shares all that a change leaves alone."""

    here: "HashTrieMap[bytes, Mark]" = field(default_factory=HashTrieMap)  # by Content.id
    below: "HashTrieMap[str, Marks]" = field(default_factory=HashTrieMap)
    # `here` before the last mark, and that mark: so `rm *` costs the same for each file of a large directory.
    last: tuple[object, Mark] | None = None

    def at(self, path: Path) -> "Marks":
        marks = self
        for name in path:
            marks = marks.below.get(name) or NO_MARKS
        return marks

    def all(self) -> Iterator[Mark]:
        stack = [self]
        while stack:
            marks = stack.pop()
            yield from marks.here.values()
            stack += marks.below.values()

    def hidden(self) -> list[Mark]:
        return [mark for mark in self.all() if mark.kind == "hidden"]

    def adding(self, mark: Mark) -> "Marks":
        return self._adding(unpack_path(mark.path)[:-1], mark)

    def _adding(self, directory: Path, mark: Mark) -> "Marks":
        if not directory:
            version = mark.file.content.id
            here = self.here.discard(version) if mark.kind == "none" else self.here.insert(version, mark)
            return Marks(here, self.below, (self.here, mark))
        inner = self.at(directory[:1])._adding(directory[1:], mark)
        kept = inner.here or inner.below
        return Marks(self.here, self.below.insert(directory[0], inner) if kept else self.below.discard(directory[0]))


NO_MARKS = Marks()
