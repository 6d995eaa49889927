"""Collects the files that an export of a path in the mount should copy."""

import os
import posixpath
from dataclasses import dataclass

from ckptfs.catalog.groups import SOURCE
from ckptfs.catalog.lookup import MODELS, RUNS, by_name
from ckptfs.catalog.members import follow
from ckptfs.catalog.nodes import Blob, Folder, Link, Node
from ckptfs.catalog.suggestions import nearest
from ckptfs.errors import NotFound
from ckptfs.operations.copying.tree_writer import Item, OutputFile, items_of
from ckptfs.operations.view import View
from ckptfs.store.log.entries import Directory, Entry, File, Path, Symlink


@dataclass(frozen=True)
class Selection:
    items: dict[Path, Item]
    left_out: list[Path]  # links that could not be kept and lead to no file


def select(view: View, path: Path, keep_links: bool) -> Selection:
    """Collect what is at and below `path`. Without `keep_links`, a link to a file is replaced by that file.

    For a step of models/, that is the files that were saved, not the derived files in every format.
    """
    found = Selection({}, [])
    pending: list[tuple[Path, Path, Entry | Node | None]] = [((), *resolve(view, path))]
    while pending:
        below, real, node = pending.pop()
        match node:
            case Blob():
                found.items[below] = OutputFile(node.size, 0o644, node.mtime_ns, node.open)
            case Folder() if (named := by_name(view.models.top(view.runs), real[1:])) and named.step:
                pending.append((below, (*real, SOURCE), node.child(SOURCE)))
            case Folder():
                found.items[below] = Directory(0o755, node.mtime_ns)
                pending += [((*below, name), (*real, name), node.child(name)) for name in node.names()]
            case Link() if "/" in node.target:
                try:
                    pending.append((below, *resolve(view, real)))
                except NotFound:
                    found.left_out.append(below)
            case Link() if keep_links:
                found.items[below] = Symlink(os.fsencode(node.target), node.mtime_ns)
            case File() | Directory():
                for inner, item in items_of(node, view.contents.open_whole).items():
                    if keep_links or not isinstance(item, Symlink):
                        found.items[(*below, *inner)] = item
                    else:
                        target = follow(view.runs, (*real[1:], *inner))
                        pending.append(((*below, *inner), real, target if isinstance(target, File) else None))
            case _:
                found.left_out.append(below)
    return found


def resolve(view: View, path: Path) -> tuple[Path, File | Directory | Folder | Blob]:
    """Follow the links in `path`. Return an equivalent path that has no link of models/, and what is there."""
    if path[0] == RUNS:
        if entry := follow(view.runs, path[1:]):
            return path, entry
        depth = next(depth for depth in reversed(range(len(path))) if follow(view.runs, path[1:depth]))
        parent = follow(view.runs, path[1:depth])
        names = list(parent.children) if isinstance(parent, Directory) else []
        if path[depth] in names:
            raise NotFound(f"{'/'.join(path[: depth + 1])!r} is a link to nothing in runs/")
        raise _missing(path, depth, names)
    assert path[0] == MODELS
    node: Folder | Blob = view.models.root(view.runs)
    for depth, name in enumerate(path[1:], 1):
        child = node.child(name) if isinstance(node, Folder) else None
        if child is None:
            raise _missing(path, depth, list(node.names()) if isinstance(node, Folder) else [])
        if isinstance(child, Link):
            target = posixpath.normpath(posixpath.join(*path[:depth], child.target))
            return resolve(view, (*target.split("/"), *path[depth + 1 :]))
        node = child
    return path, node


def _missing(path: Path, depth: int, names: list[str]) -> NotFound:
    cure = nearest(path[depth], sorted(names))
    return NotFound(f"{'/'.join(path[:depth])!r} has no {path[depth]!r}{cure}")
