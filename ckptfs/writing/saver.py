"""Storing whole files in one commit, for writers that need no spool because they keep their own bytes."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from ckptfs.adapters import registry
from ckptfs.adapters.layout import Layout, Source
from ckptfs.catalog.contents import StoredContents
from ckptfs.catalog.members import follow
from ckptfs.store.data.pieces import PieceList
from ckptfs.store.data.upload import Stale, Upload
from ckptfs.store.log.edits import Put
from ckptfs.store.log.entries import Content, Directory, Entry, File, Path, find, pack_path, version_of
from ckptfs.store.store import ALREADY_LISTED, Scope, Store
from ckptfs.system.threads import run_in_thread
from ckptfs.writing.appending import AppendedFile
from ckptfs.writing.conflicts import Change, resolve
from ckptfs.writing.cutting import Known, by_range, ingest, known_from, new_content, nothing_known
from ckptfs.writing.delta_bases import Lineage, may_become_base
from ckptfs.writing.examination import Evidence, OpenFile, examined, open_stored
from ckptfs.writing.holding import Holder
from ckptfs.writing.joint_commit import Gather, commit_jointly
from ckptfs.writing.transaction import Transaction, commit


@dataclass(frozen=True)
class NewFile:
    source: Source  # must not change before the commit: it is read again if the collector takes its chunks
    mode: int = 0o644
    mtime_ns: int = field(default_factory=time.time_ns)
    layout: Layout | None = None  # if the caller has inspected it already
    growing: bool = False  # a log that starts with the file at its path, which therefore need not go to the history
    pinned: bool = False
    known: Known = nothing_known  # gives the pieces of it that the store has already


class _ChangedMeanwhile(Exception):
    """The file that is appended to has changed since it was read."""


class Saver:
    """Uploads files and commits them. Keep one per process: what it has saved is the base of the next step's deltas."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.contents = StoredContents(store)
        self.lineage = Lineage(self.contents)

    def save(
        self,
        files: Mapping[Path, NewFile],
        first: Callable[[Transaction], object] = lambda transaction: None,
        scope: Path | Scope = ALREADY_LISTED,
        gather: Gather | None = None,
        holder: Holder | None = None,
    ) -> None:
        """Store `files` in one commit, after whatever `first` adds to its transaction.

        `first` runs when all bytes have been read, and again after each lost race. It may raise to call the save off.
        `scope` is the part of runs/ that it looks at. `holder` has the chunks that were sent ahead, and is ended.
        With `gather`, several processes call this, and one of them runs `first` and commits the files of all.
        """
        store, holder = self.store, holder or Holder(self.store)
        pieces: dict[Path, PieceList] = {}
        preparing, refreshing = store.start_preparing(), run_in_thread(store.log.refresh)
        layouts = {path: file.layout or registry.inspect(file.source) for path, file in files.items()}
        contents = {path: new_content(file.source.size, layouts[path]) for path, file in files.items()}

        def build(transaction: Transaction, puts: Sequence[Put]) -> None:
            first(transaction)
            transaction.end_holds(*holder.ids)
            for wanted in puts:
                if put := resolve(transaction.root, Change(wanted), delayed=False):
                    transaction.add(put)

        def open_file(path: Path) -> Source | None:
            stored = functools.partial(store.runs, ALREADY_LISTED)
            return files[path].source if path in files else open_stored(self.contents, stored, path)

        store.list_external(scope)
        # A new file may replace an external object, which has to be listed to be hidden.
        store.list_external(Scope(directories={path[:-1] for path in files if not find(store.log.state.root, path)}))
        refreshing.result()
        with holder.ending_on_failure():
            while True:
                upload = holder.upload()
                for path, file in files.items():
                    again = replace(file, known=known_from(by_range(pieces[path]))) if path in pieces else file
                    contents[path], pieces[path] = self._send(
                        upload, path, again, layouts[path], contents[path], open_file
                    )
                upload.finish()
                preparing.result()
                holder.wait()
                puts = [_put(path, file, contents[path]) for path, file in files.items()]
                try:
                    if gather:
                        commit_jointly(store, gather, upload, puts, build, scope, holder.ids)
                    else:
                        commit(store, functools.partial(build, puts=puts), uploads=[upload])
                    break
                except Stale:
                    holder.secure(upload)  # so that only what the collector took is sent again
        for path, content in contents.items():
            self.lineage.note(path, content)

    def append(
        self, path: Path, tail: Source, newest: Callable[[], Directory], first: Callable[[Transaction], object]
    ) -> None:
        """Add `tail` to the end of the file at `path` as it is at the commit, or create the file.

        `newest` reads the tree, and `first` is as in `save`.
        """

        def check(before: Entry | None, transaction: Transaction) -> None:
            first(transaction)
            if version_of(follow(transaction.root, path)) != version_of(before):
                raise _ChangedMeanwhile

        while True:
            before, file = follow(newest(), path), NewFile(tail, growing=True)
            if isinstance(before, File):
                whole = AppendedFile(self.store, before.content, tail)
                file = NewFile(whole, growing=True, known=whole.known)
            with suppress(_ChangedMeanwhile):
                return self.save({path: file}, functools.partial(check, before))

    def _send(
        self, upload: Upload, path: Path, file: NewFile, layout: Layout, content: Content, open_other: OpenFile
    ) -> tuple[Content, PieceList]:
        bases, keep = self.lineage.bases(path), functools.partial(may_become_base, path)
        content, pieces = ingest(upload, file.source, layout, content, file.known, bases, file.growing, keep)
        return examined(content, path, file.source, layout, Evidence(pieces, upload.peaks), open_other), pieces


def _put(path: Path, file: NewFile, content: Content) -> Put:
    return Put(
        pack_path(path), time.time_ns(), File(content, file.mode, file.mtime_ns, pinned=file.pinned), file.growing
    )
