"""Merges the committed tree with the external objects that are not hidden, giving runs/ as users see it."""

import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from rpds import HashTrieMap

from ckptfs.store.external.folders import MARKER, ExternalFolder
from ckptfs.store.log.edits import Edit, MakeDirectory, Mark, Move, Put, Remove, SetAttributes, with_attributes
from ckptfs.store.log.entries import Directory, Entry, File, Path, find, pack_path, unpack_path
from ckptfs.store.log.marks import NO_MARKS, Marks


@dataclass(frozen=True)
class _Merged:
    committed: Directory | None
    folder: ExternalFolder
    marks: Marks
    shown: "HashTrieMap[str, Entry]"  # the folder's own objects
    below: Mapping[str, "_Merged"]
    result: Directory | None  # `committed` itself where no external object shows


class Overlay:
    """Merges the two trees. It reuses its last result, so that an unchanged directory stays the same object."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last: _Merged | None = None

    def merge(self, committed: Directory, external: ExternalFolder, marks: Marks) -> Directory:
        if external.is_empty:
            return committed
        with self._lock:
            self._last = _merge(committed, external, marks, self._last)
            return self._last.result or committed


def _merge(committed: Directory | None, folder: ExternalFolder, marks: Marks, last: _Merged | None) -> _Merged:
    if last and last.committed is committed and last.folder is folder and last.marks is marks:
        return last
    shown = _shown(folder, marks, last)
    own = committed.children if committed else HashTrieMap()
    below = {
        name: _merge(over, inner, marks.below.get(name) or NO_MARKS, last.below.get(name) if last else None)
        for name, inner in folder.folders.items()
        if isinstance(over := own.get(name), Directory | None)
    }
    inner = {name: each.result for name, each in below.items() if each.result and each.result is not each.committed}
    marker = folder.objects.get(MARKER)
    result = committed
    if shown or inner or not folder.listed or (marker and _marked(marker, marks)):
        mode, mtime_ns = (committed.mode, committed.mtime_ns) if committed else (0o755, 0)
        if committed and len(shown) <= len(own):
            uncovered = {name: entry for name, entry in shown.items() if name not in own}
            result = committed.edited({**uncovered, **inner}, mode, mtime_ns or folder.mtime_ns)
        else:
            result = Directory(mode, mtime_ns or folder.mtime_ns, shown.update(own, inner))
    return _Merged(committed, folder, marks, shown, below, result)


def _shown(folder: ExternalFolder, marks: Marks, last: _Merged | None) -> "HashTrieMap[str, Entry]":
    last = last if last and last.folder.objects is folder.objects else None
    if last and last.marks.here is marks.here:
        return last.shown
    shown, versions = folder.entries, list(marks.here)
    if last and marks.last and marks.last[0] is last.marks.here:
        shown, versions = last.shown, [marks.last[1].file.content.id]
    for name in filter(None, (folder.names.get(version) for version in versions)):
        file, entry = _marked(folder.objects[name], marks), folder.entries[name]
        shown = shown.insert(name, file if isinstance(entry, File) else entry) if file else shown.discard(name)
    return shown


def _marked(file: File, marks: Marks) -> File | None:
    """Return an object with the attributes that the log gives it, or None if the log hides it."""
    mark = marks.here.get(file.content.id)
    return file if mark is None else None if mark.kind == "hidden" else mark.file


def showing(
    committed: Directory, external: ExternalFolder, marks: Marks, path: Path, deep: bool
) -> Iterator[tuple[Path, File]]:
    """Yield the visible external object at `path`. For a directory, yield its marker, or if `deep` all below it."""
    if any(not isinstance(find(committed, path[:depth]), Directory | None) for depth in range(1, len(path) + 1)):
        return
    folder, parent = external.at(path), external.at(path[:-1])
    if folder:
        markers = [((*path, name), folder.objects[name]) for name in folder.objects.keys() & {MARKER}]
        found = list(folder.walk(path)) if deep else markers
    else:
        found = [(path, parent.objects[path[-1]])] if parent and path and path[-1] in parent.objects else []
    for at, listed in found:
        covered = find(committed, at) or any(isinstance(find(committed, at[:n]), File) for n in range(len(at)))
        if not covered and (file := _marked(listed, marks.at(at[:-1]))):
            yield at, file


def with_marks(
    committed: Directory, external: ExternalFolder, marks: Marks, edit: Edit, deep: bool = True
) -> list[Edit]:
    """Translate an edit of the merged tree into edits to commit, hiding the objects that it replaces or removes."""
    if external.is_empty or not isinstance(edit, Put | Remove | Move | SetAttributes):
        return [edit]
    path = unpack_path(edit.target if isinstance(edit, Move) else edit.path)
    if isinstance(edit, SetAttributes) and external.at(path):
        return [edit] if find(committed, path) else [MakeDirectory(edit.path, edit.at_ns), edit]
    if isinstance(edit, Put) and isinstance(edit.entry, File) and edit.entry.content.key:  # a hidden one is restored
        return [Remove(edit.path, edit.at_ns), Mark(edit.path, edit.at_ns, edit.entry, "changed")]
    found = list(showing(committed, external, marks, path, deep))
    if isinstance(edit, SetAttributes):
        changed = with_attributes(found[0][1], edit) if found else None
        return [Mark(edit.path, edit.at_ns, changed, "changed") if isinstance(changed, File) else edit]
    hides = [Mark(pack_path(at), edit.at_ns, file, "hidden") for at, file in found]
    # As on a disk, a directory outlasts its last file.
    kept = (
        [MakeDirectory(pack_path(path[:-1]), edit.at_ns)] if external.at(path[:-1]) and isinstance(edit, Remove) else []
    )
    return [edit, *(kept if not find(committed, path[:-1]) else ()), *hides]
