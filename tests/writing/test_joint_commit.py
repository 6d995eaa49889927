import numpy as np
import pytest

from ckptfs.store.collector import collect
from ckptfs.store.data.deltas import Candidates
from ckptfs.store.data.upload import Stale
from ckptfs.store.log.edits import Put
from ckptfs.store.log.entries import Content, File
from ckptfs.store.store import open_store
from ckptfs.writing.transaction import commit


@pytest.mark.parametrize("relies_on", ["chunk", "base"])
def test_a_process_does_not_commit_anothers_upload_that_relies_on_what_was_collected(tmp_path, relies_on):
    leader, other = (open_store(str(tmp_path / "store"), cache_dir=str(tmp_path / name)) for name in "ab")
    numbers = np.random.default_rng(0).integers(0, 1 << 12, 200_000, np.uint16)

    def put(store, upload, piece):
        file = File(Content(b"id", piece.size, pieces=(piece,)), 0o644, 0)
        commit(store, lambda transaction: transaction.add(Put(b"f", 0, file)), uploads=[upload])

    old = (first := other.upload()).add(numbers.tobytes(), 2, keep=True)
    put(other, first, old)
    commit(leader, lambda transaction: transaction.remove(("f",)))
    assert collect(leader, grace=0).freed_bytes
    numbers[::1000] += relies_on == "base"
    piece = (upload := other.upload()).add(numbers.tobytes(), 2, Candidates([old.digest], are_guesses=False))
    other.log.refresh()  # its pack is of the new epoch, and so is sound by itself
    upload.finish()
    manifest, joint = upload.manifest(), leader.upload()
    assert (manifest.bases if relies_on == "base" else manifest.reused) == {old.digest}
    joint.adopt(manifest)
    with pytest.raises(Stale):
        put(leader, joint, piece)
