"""External objects that were deleted or replaced through ckptfs. They are only hidden until `delete_hidden` runs."""

import os
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from ckptfs.store.external.folders import MARKER
from ckptfs.store.log.edits import Mark
from ckptfs.store.log.entries import unpack_path
from ckptfs.store.log.state import State
from ckptfs.store.store import Store

_BATCH = 256


def hidden_objects(store: Store, state: State) -> list[Mark]:
    """Return the marks of the hidden objects that are still in the bucket, going by the listings so far."""
    external = store.external.root
    return [mark for mark in state.marks.hidden() if external.has(unpack_path(mark.path)[:-1], mark.file.content.id)]


def delete_hidden(store: Store) -> list[Mark]:
    """Delete the hidden objects for good, and return their marks. One that was rewritten since is left alone."""
    store.prepare_to_write()
    state = store.log.refresh()
    store.external.expire()
    store.external.look((), deep=True)
    marks = hidden_objects(store, state)
    gone = set(state.marks.hidden()) - set(marks)

    def stands(mark: Mark, state: State) -> bool:
        return state.marks.at(unpack_path(mark.path)[:-1]).here.get(mark.file.content.id) == mark

    def delete(mark: Mark) -> bool:
        content = mark.file.content
        return stands(mark, store.log.state) and store.backend.delete_external(os.fsdecode(content.key), content.etag)

    files = [mark for mark in marks if unpack_path(mark.path)[-1] != MARKER]
    folders = sorted(set(marks) - set(files), key=lambda mark: mark.path, reverse=True)  # children first, as for rmdir
    deleted = []
    with ThreadPoolExecutor(8) as pool:
        for start in range(0, len(files), _BATCH):
            store.log.refresh()  # some may have been restored
            batch = files[start : start + _BATCH]
            deleted += [mark for mark, done in zip(batch, pool.map(delete, batch), strict=True) if done]
    gone.update(deleted, filter(delete, folders))
    store.commit(lambda state: [replace(mark, kind="none") for mark in gone if stands(mark, state)])
    store.external.expire()
    return deleted
