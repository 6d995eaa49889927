"""The files of a step, with symbolic links followed."""

import os
import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from blake3 import blake3

from ckptfs.adapters.layout import MAX_NESTING
from ckptfs.catalog import file_names, sok_rounds
from ckptfs.catalog.groups import SOURCE
from ckptfs.catalog.scanning import Listing
from ckptfs.store.log.entries import Directory, Entry, File, Path, Symlink, find

_MAX_LINKS = 40


@dataclass(frozen=True)
class StepFiles:
    base: Path  # the step's directory, or the directory that holds its files
    top: tuple[str, ...]  # its names in `base`
    files: dict[str, File]  # by relative POSIX path
    broken: tuple[str, ...]  # links that are named as checkpoints and lead to no file in runs/
    digest: bytes  # equal for equal names and bytes, and the same `cut`
    mtime_ns: int
    links: tuple[Path, ...]  # its symbolic links, which make it depend on the rest of the tree
    doubtful: tuple[str, ...] = ()  # the weights of SOK's tables that may be cut short, which other steps tell
    cut: Mapping[str, str] = field(default_factory=dict)  # those that are, and why


def collect(runs: Directory, listing: Listing) -> StepFiles:
    base, entries = listing.directory, dict(listing.entries + listing.shared)
    mtime_ns = max(entry.mtime_ns for _, entry in listing.entries)
    if len(entries) == 1 and isinstance(only := listing.entries[0][1], Directory):
        base, entries = (*base, listing.entries[0][0]), _lasting(only)
    files, broken, links = {}, [], []
    for name, entry in sorted(_leaves("", entries), key=lambda leaf: leaf[0]):
        target: Entry | None = entry
        if isinstance(entry, Symlink):
            links.append((*base, *name.split("/")))
            target = follow(runs, links[-1])
        if isinstance(target, File):
            files[name] = target
        # A copy of a step of models/ has the links of source/, which need not work where it is now.
        elif (
            target is None
            and file_names.names_a_checkpoint(posixpath.basename(name))
            and not name.startswith(SOURCE + "/")
        ):
            broken.append(name)
    digest = blake3()
    for name, file in files.items():
        digest.update(os.fsencode(name) + b"\0" + file.content.id)
    shared = dict(listing.shared)
    mtime_ns = max((file.mtime_ns for name, file in files.items() if name not in shared), default=mtime_ns)
    top, doubtful = tuple(sorted(entries)), sok_rounds.doubtful(files)
    return StepFiles(base, top, files, tuple(broken), digest.digest(), mtime_ns, tuple(links), doubtful)


def with_tables_checked(runs: Directory, listing: Listing, found: StepFiles) -> StepFiles:
    """`found` with its `cut`. This depends on the other steps, so it cannot be remembered with the listing."""
    is_numbered = listing.number is not None and found.base != listing.directory
    reasons = {name: sok_rounds.why_cut(runs, found.base, found.files, name, is_numbered) for name in found.doubtful}
    cut = {name: reason for name, reason in reasons.items() if reason}
    return replace(found, cut=cut, digest=blake3(found.digest + ascii(list(cut)).encode()).digest()) if cut else found


def follow(runs: Directory, path: Path) -> File | Directory | None:
    """What `path` leads to. An absolute link leads nowhere, as its meaning differs from one machine to the next."""
    done: list[str] = []
    rest, links = list(reversed(path)), 0
    while rest:
        name = rest.pop()
        if name == "..":
            if not done:
                return None
            done.pop()
        elif name not in ("", "."):
            entry = find(runs, (*done, name))
            if entry is None:
                return None
            if not isinstance(entry, Symlink):
                done.append(name)
            elif entry.target.startswith(b"/") or (links := links + 1) > _MAX_LINKS:
                return None
            else:
                rest += reversed(os.fsdecode(entry.target).split("/"))
    found = find(runs, tuple(done))
    return None if isinstance(found, Symlink) else found


def _lasting(directory: Directory) -> dict[str, Entry]:
    return {name: entry for name, entry in directory.children.items() if not file_names.is_temporary(name)}


def _leaves(prefix: str, entries: dict[str, Entry]) -> Iterator[tuple[str, File | Symlink]]:
    for name, entry in entries.items():
        if not isinstance(entry, Directory):
            yield prefix + name, entry
        elif prefix.count("/") < MAX_NESTING:
            yield from _leaves(f"{prefix}{name}/", _lasting(entry))
