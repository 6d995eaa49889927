"""Laying out as ordinary files the saves of a spool whose store was emptied or replaced.

They are not published unasked: the store that is at that address now may be another project's.
"""

import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress

from ckptfs.store.log.edits import Edit, Move, Put
from ckptfs.store.log.entries import File, Path, unpack_path

Ranges = Sequence[tuple[int, int, str | None]]  # the name of a spool file, or None for bytes that the store had

_COPIED_AT_ONCE = 1 << 20


def lay_out(spool: str, changes: Iterable[tuple[Edit, Ranges | None]]) -> str | None:
    """Put the last version of each saved file below a folder in the spool. Return the folder, if there is any file."""
    folder, scratch = os.path.join(spool, "runs"), os.path.join(spool, "runs.tmp")
    if os.path.isdir(folder):
        return folder
    files: dict[Path, tuple[int, Ranges]] = {}
    for edit, ranges in changes:
        if isinstance(edit, Move):
            source, target = unpack_path(edit.path), unpack_path(edit.target)
            for path in [path for path in files if path[: len(source)] == source]:
                files[target + path[len(source) :]] = files.pop(path)
        elif isinstance(edit, Put) and isinstance(edit.entry, File) and ranges is not None and _exist(spool, ranges):
            files[unpack_path(edit.path)] = edit.entry.content.size, ranges
    if not files:
        return None
    shutil.rmtree(scratch, ignore_errors=True)
    for path, (size, ranges) in reversed(files.items()):
        place = os.path.join(scratch, *path) + ("" if all(name for _, _, name in ranges) else ".partial")
        with suppress(FileExistsError, NotADirectoryError):  # it was removed, and a later save has its name
            os.makedirs(os.path.dirname(place), exist_ok=True)
            _write(spool, place, size, ranges)
    os.rename(scratch, folder)
    return folder


def _exist(spool: str, ranges: Ranges) -> bool:
    """A spool file goes when its save is committed."""
    return all(os.path.exists(os.path.join(spool, name)) for _, _, name in ranges if name)


def _write(spool: str, place: str, size: int, ranges: Ranges) -> None:
    match ranges:
        case [(0, end, str(name))] if end == size == os.path.getsize(os.path.join(spool, name)):
            return os.link(os.path.join(spool, name), place)  # which takes no room
    with open(place, "xb") as target:
        target.truncate(size)
        for start, end, source in ranges:
            if source:
                with open(os.path.join(spool, source), "rb") as file:
                    file.seek(target.seek(start))
                    for offset in range(start, end, _COPIED_AT_ONCE):
                        target.write(file.read(min(_COPIED_AT_ONCE, end - offset)))
