"""Keeps the pointer files beside a model's steps true. `catalog.pointers` knows their formats."""

import os
import posixpath
import time
from collections.abc import Iterator
from dataclasses import dataclass

from ckptfs.adapters.layout import Layout
from ckptfs.adapters.sources import BytesSource
from ckptfs.catalog import lookup, pointers
from ckptfs.catalog.latest import is_later
from ckptfs.catalog.models import Models
from ckptfs.catalog.scanning import TOP_MODEL
from ckptfs.catalog.step import Step
from ckptfs.catalog.timeline import Timeline
from ckptfs.errors import NotFound
from ckptfs.operations.rollback import links
from ckptfs.store.log.entries import Directory, Entry, File, Path, Symlink, find
from ckptfs.writing.cutting import ingest, new_content
from ckptfs.writing.transaction import Transaction


@dataclass(frozen=True)
class PointerFile:
    """A pointer as it was found. It may be a symbolic link, as `latest` often is."""

    kind: pointers.Pointer
    path: Path
    entry: File | Symlink
    text: bytes

    def names(self, step: Step) -> bool:
        if self._is_a_number:
            return int(self.text) == step.number
        return self.kind.names_step(self.text, _names(step))

    def write(self, transaction: Transaction, step: Step, directory: Path) -> bool:
        """Put a pointer like this one in `directory`, naming `step`. Returns False if its kind cannot name that."""
        if self._is_a_number and step.number is not None:
            text: bytes | None = b"%d" % step.number
        else:
            text = self.kind.text(_names(step), self._as_in(directory))
        if text is None:
            return False
        path = (*directory, self.kind.name)
        if isinstance(self.entry, Symlink):
            transaction.put(path, Symlink(posixpath.basename(text), time.time_ns()))
        else:
            transaction.put(path, small_file(transaction, text, self.entry.mode))
        return True

    def copy(self, transaction: Transaction, directory: Path) -> None:
        if isinstance(self.entry, File):
            transaction.put((*directory, self.kind.name), small_file(transaction, self.text, self.entry.mode))

    @property
    def _is_a_number(self) -> bool:
        """Some trainers write a bare step number in `latest`, whatever the step's name."""
        return self.kind is pointers.DEEPSPEED and isinstance(self.entry, File) and _is_plain_number(self.text.strip())

    def _as_in(self, directory: Path) -> bytes:
        """Its text, with any directory in it changed from the old model's to `directory`."""
        parent, name = posixpath.split(self.text.strip())
        way = os.fsencode(links.relative(directory, self.path[:-1]))
        return posixpath.join(posixpath.normpath(posixpath.join(parent, way)), name) if parent else name


def pointer_files(timeline: Timeline, directory: Path) -> Iterator[PointerFile]:
    """Those in a model's directory."""
    of_steps = {name for listing in timeline.scan.steps.values() for name, _ in listing.entries}
    for name in sorted(pointers.BY_NAME.keys() - of_steps):
        if found := _read(timeline, (*directory, name), find(timeline.runs, (*directory, name))):
            yield found


def was_further_on(models: Models, runs: Directory, path: Path, earlier: File) -> bool:
    """Whether an earlier version of the pointer at `path` names a step that is later than the one named now."""
    if not (model := lookup.by_path(models.top(runs), path[:-1])) or model.step:
        return False
    try:
        timeline = models.timeline(runs, model.model or TOP_MODEL)
    except NotFound:
        return False
    steps = [timeline.step(listing) for listing in timeline.scan.steps.values()]
    versions = (_read(timeline, path, entry) for entry in (earlier, find(runs, path)))
    then, now = (list(filter(each.names, steps)) if each else [] for each in versions)
    return bool(then) and all(is_later(timeline, then[0], step) for step in now)


def _read(timeline: Timeline, path: Path, entry: Entry | None) -> PointerFile | None:
    kind = pointers.BY_NAME[path[-1]]
    if isinstance(entry, Symlink):
        return PointerFile(kind, path, entry, entry.target)
    if isinstance(entry, File) and entry.content.size <= pointers.MAX_BYTES:
        text = timeline.reader.contents.open(entry.content).read(0, entry.content.size)
        return PointerFile(kind, path, entry, bytes(text))
    return None


def small_file(transaction: Transaction, text: bytes, mode: int = 0o644) -> File:
    """A new file that is no checkpoint, to `put` in the same transaction."""
    content, _ = ingest(transaction.upload, BytesSource(text), Layout(), new_content(len(text), Layout()))
    return File(content, mode, time.time_ns())


def _is_plain_number(text: bytes) -> bool:
    return text.isdigit() and len(text) < 20 and text == b"%d" % int(text)


def _names(step: Step) -> list[str]:
    """A step's entries, first the one that its loader takes."""
    names = [name for name, _ in step.listing.entries]
    return sorted(names, key=lambda name: name not in step.loader_path) if names[1:] else names
