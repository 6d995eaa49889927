"""Storing whole files in one commit, for writers that need no spool because they keep their own bytes."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from ckptfs.adapters import registry
from ckptfs.adapters.layout import Layout, Source
from ckptfs.catalog.contents import StoredContents
from ckptfs.store.data.upload import Stale
from ckptfs.store.log.edits import Edit, Put
from ckptfs.store.log.entries import Content, File, Path, find, pack_path
from ckptfs.store.log.state import Commit, State, advance
from ckptfs.store.store import Store
from ckptfs.system.threads import run_in_thread
from ckptfs.writing.conflicts import Change, resolve
from ckptfs.writing.cutting import ingest, new_content
from ckptfs.writing.delta_bases import Lineage, may_become_base


@dataclass(frozen=True)
class NewFile:
    source: Source  # must stay the same until the commit, since a collector can make it necessary to read it again
    mode: int = 0o644
    mtime_ns: int = field(default_factory=time.time_ns)
    layout: Layout | None = None  # if the caller has inspected it already
    growing: bool = False  # a log that starts with what is at its path, which therefore need not be kept
    pinned: bool = False


class Saver:
    """Keep one for as long as the process lives: what it has saved is the base of the next step's deltas."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.contents = StoredContents(store)
        self.lineage = Lineage(self.contents)

    def save(
        self,
        files: Mapping[Path, NewFile],
        first: Callable[[State], Sequence[Edit]] = lambda state: (),
        merged: bool = False,
        below: Path | None = None,
    ) -> State:
        """Commit the edits that `first` makes of the newest state, and then `files`.

        `first` runs when all bytes have been read, and again after each lost race. It may raise to call the save off.
        With `merged`, its tree has the external objects that have been listed, as in `Store.commit_merged`, and
        all those `below`.
        """
        preparing, looking = self.store.start_preparing(), run_in_thread(self.store.log.refresh)
        layouts = {path: file.layout or registry.inspect(file.source) for path, file in files.items()}
        contents = {path: new_content(file.source.size, layouts[path]) for path, file in files.items()}

        def puts(state: State) -> list[Edit]:
            changes = (Change(_put(path, file, contents[path])) for path, file in files.items())
            return [put for change in changes if (put := resolve(state.root, change, delayed=False))]

        def plan(state: State) -> list[Edit]:
            edits = self.store.edits_of_merged(state, first) if merged else list(first(state))
            return edits + self.store.edits_of_merged(advance(state, Commit(edits=tuple(edits))), puts)

        if below is not None:
            self.store.external.look(below, deep=True)
        for directory in {path[:-1] for path in files if not find(self.store.log.state.root, path)}:
            self.store.external.look(directory)  # an external object that is saved over gets hidden
        looking.result()
        while True:
            upload = self.store.upload()
            for path, file in files.items():
                bases, keep = self.lineage.bases(path), functools.partial(may_become_base, path)
                ingest(upload, file.source, layouts[path], contents[path], bases=bases, growing=file.growing, keep=keep)
            upload.finish()
            preparing.result()
            try:
                state = self.store.commit(plan, [upload])
            except Stale:
                self.store.log.refresh()
                continue
            for path, content in contents.items():
                self.lineage.note(path, content)
            return state


def _put(path: Path, file: NewFile, content: Content) -> Put:
    return Put(
        pack_path(path), time.time_ns(), File(content, file.mode, file.mtime_ns, pinned=file.pinned), file.growing
    )
