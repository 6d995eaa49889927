"""Copying external objects into the store, where they are packed. The objects stay where they are, hidden."""

import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from ckptfs.catalog.lookup import shown
from ckptfs.store.external.blocks import Changed
from ckptfs.store.external.folders import MARKER
from ckptfs.store.external.overlay import showing
from ckptfs.store.log.edits import MakeDirectory, Mark, SetAttributes
from ckptfs.store.log.entries import Directory, Entry, File, Path, Symlink, find, pack_path
from ckptfs.store.store import Store
from ckptfs.writing.saver import NewFile, Saver
from ckptfs.writing.transaction import Transaction, commit

_BATCH_BYTES = 32 << 20
_BATCH_FILES = 500


@dataclass(frozen=True)
class Imported:
    files: int
    size: int
    stored: int


def import_objects(store: Store, path: Path, progress: Callable[[int, int], None] = lambda *_: None) -> Imported:
    """Import the external objects below `path`. Files are committed in batches, so a rerun resumes the work."""
    runs, state, external = store.runs(path, newest=True), store.log.state, store.external.root
    found = dict(showing(state.root, external, state.marks, path, deep=True))
    files = {at: entry for at in found if isinstance(entry := find(runs, at), File)}
    saver, sent = Saver(store), store.sender.sent_bytes
    done, total = 0, sum(file.content.size for file in files.values())
    for batch in _batches(files):
        _save(saver, batch)
        done += sum(file.content.size for file in batch.values())
        progress(done, total)

    def links_and_directories(transaction: Transaction) -> None:
        root = transaction.root
        for at, file in found.items():
            if isinstance(link := find(runs, at), Symlink) and find(root, at) == link:
                transaction.put(at, link)
            elif at[-1] == MARKER and isinstance(find(root, at[:-1]), Directory):
                transaction.add(MakeDirectory(pack_path(at[:-1]), file.mtime_ns))
                transaction.add(Mark(pack_path(at), time.time_ns(), file, "hidden"))

    commit(store, links_and_directories)
    return Imported(len(files), total, store.sender.sent_bytes - sent)


def _batches(files: Mapping[Path, File]) -> Iterator[dict[Path, File]]:
    """Group files, oldest first. A large file ends its batch, so that the next step can be a delta of it."""
    batch, size = dict[Path, File](), 0
    for path, file in sorted(files.items(), key=lambda pair: (pair[0][:-1][:1], pair[1].mtime_ns)):
        batch[path], size = file, size + file.content.size
        if size >= _BATCH_BYTES or len(batch) == _BATCH_FILES:
            yield batch
            batch, size = {}, 0
    if batch:
        yield batch


def _save(saver: Saver, files: Mapping[Path, File]) -> None:
    def opened(file: File) -> NewFile:
        source = saver.store.open(file.content)
        source.read(0, 1)  # small files arrive here, side by side
        return NewFile(source, file.mode, file.mtime_ns, saver.contents.layout(file.content), pinned=file.pinned)

    def unpin(transaction: Transaction) -> None:
        """Unpin the objects so that their copies, which are pinned instead, can replace them."""
        for path, file in files.items():
            now: Entry | None = find(transaction.root, path)
            if now != file:
                raise Changed(f"{shown(path)!r} was changed during the import: run it again to import the rest")
        transaction.add(*(SetAttributes(pack_path(at), 0, pinned=False) for at, file in files.items() if file.pinned))

    with ThreadPoolExecutor(8) as pool:
        new = dict(zip(files, pool.map(opened, files.values()), strict=True))
    saver.save(new, unpin)
