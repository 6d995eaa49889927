"""Where symbolic links lead, and how they go on doing so when they or their targets move."""

import os
import posixpath
from collections.abc import Collection, Iterator

from msgspec.structs import replace

from ckptfs.store.log.entries import Directory, Path, Symlink, find, walk


def all_links(runs: Directory) -> Iterator[tuple[Path, Symlink]]:
    return ((path, entry) for path, entry in walk(runs) if isinstance(entry, Symlink))


def destination(runs: Directory, path: Path, link: Symlink) -> Path:
    """The path below runs/ that a link names, or () if there is none.

    Where an absolute link's writer had runs/ is not known. It counts if its end names something beside the link.
    """
    target = os.fsdecode(link.target)
    if target.startswith("/"):
        names = tuple(filter(None, target.split("/")))
        ends = ((*path[:-1], *names[start:]) for start in range(len(names)))
        return next((end for end in ends if end != path and find(runs, end)), ())
    names = tuple(posixpath.normpath(posixpath.join(*path[:-1], target)).split("/"))
    return () if names[0] in (".", "..") else names


def leading_to(target: Path, path: Path, link: Symlink) -> Symlink:
    """`link` as it has to be at `path` in order to name `target`."""
    return replace(link, target=os.fsencode(relative(target, path[:-1])))


def relative(target: Path, directory: Path) -> str:
    return posixpath.relpath(posixpath.join("/", *target), posixpath.join("/", *directory))


def top_of(path: Path, tops: Collection[Path]) -> Path:
    """The one of `tops` that `path` is or lies in, or ()."""
    return next((path[:end] for end in range(1, len(path) + 1) if path[:end] in tops), ())


def aliases(runs: Directory, directory: Path, paths: Collection[Path]) -> set[Path]:
    """The links directly in `directory` that lead into `paths`, also by way of one another."""
    parent, found = find(runs, directory), set(paths)
    entries = parent.children.items() if isinstance(parent, Directory) else ()
    links = {(*directory, name): entry for name, entry in entries if isinstance(entry, Symlink)}
    targets = {path: destination(runs, path, link) for path, link in links.items()}
    while more := {path for path, target in targets.items() if path not in found and top_of(target, found)}:
        found |= more
    return found - set(paths)
