import errno
import os
import random
import threading

import pytest

from ckptfs.writing.drafts.draft import Draft, FrozenDraft
from ckptfs.writing.drafts.spool import Spool

MIB = 1 << 20


@pytest.fixture
def spool(tmp_path):
    spool = Spool.create(str(tmp_path))
    yield spool
    spool.close(keep=False)


@pytest.mark.parametrize("seed", range(4))
def test_writes_of_any_size_and_order_read_back_and_are_in_the_files_once_frozen(spool, seed):
    rng, draft, expected = random.Random(seed), Draft(spool, FrozenDraft(), None), bytearray()
    for _ in range(80):
        offset = len(expected) if rng.random() < 0.7 else rng.randrange(len(expected) + MIB)
        data = rng.randbytes(rng.choice([1, 5000, MIB // 2, MIB]))
        draft.write(offset, data)
        expected += bytes(max(offset - len(expected), 0))
        expected[offset : offset + len(data)] = data
        if rng.random() < 0.1:
            start = max(len(expected) - 3 * MIB, 0)
            assert draft.read(start, 4 * MIB) == expected[start:]
        if rng.random() < 0.1:
            for start, end, file in draft.freeze().data.ranges:
                assert os.pread(file.fd, end - start, start) == expected[start:end]
    assert draft.freeze().data.read(0, len(expected)) == expected


def test_a_write_that_fails_in_the_background_is_loud_and_is_not_lost(spool, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.EIO, "the disk fails")

    draft, data = Draft(spool, FrozenDraft(), None), os.urandom(MIB)
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", fail)
        draft.write(0, data)
        for call in (draft.freeze, lambda: draft.read(0, 1)):
            with pytest.raises(OSError, match="the disk fails"):
                call()
    (file,) = draft.freeze().data.spool_files()
    assert os.pread(file.fd, 2 * MIB, 0) == data


def test_all_files_together_hold_few_writes_in_memory_while_the_disk_is_slow(spool):
    busy, data, files = threading.Event(), os.urandom(MIB // 4), [spool.new_file() for _ in range(40)]
    spool.defer(busy.wait)
    for file in files:
        file.write(0, data)
    waiting = [file for file in files if os.pread(file.fd, len(data), 0) != data]
    busy.set()
    assert 0 < len(waiting) <= 16
    assert all(file.read(0, len(data)) == data for file in files)
