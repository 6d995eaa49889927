import gc
import os
import random
import weakref

import pytest

from ckptfs.adapters.sources import BytesSource, Computed, Concat, FileSource, Slice, SourceFile, read_exactly
from ckptfs.errors import Truncated

DATA = random.Random(0).randbytes(1000)


def test_every_source_reads_any_range_as_bytes_do(tmp_path):
    (tmp_path / "file").write_bytes(DATA)
    sources = [
        FileSource(tmp_path / "file"),
        Slice(BytesSource(b"abc" + DATA + b"def"), 3, 1000),
        Concat([DATA[:10], b"", (490, lambda: BytesSource(DATA[10:500])), DATA[500:]]),
        Computed(1000, 64, lambda offset, length: DATA[offset : offset + length]),
    ]
    rng = random.Random(1)
    for source in sources:
        assert source.size == 1000
        for offset, length in ((rng.randrange(1100), rng.randrange(600)) for _ in range(200)):
            assert source.read(offset, length) == DATA[offset : offset + length]


def test_missing_bytes_are_an_error_and_never_a_shifted_read():
    short = BytesSource(b"abc")
    for source in (Slice(short, 1, 5), Concat([(4, lambda: short), b"x"]), short):
        with pytest.raises(Truncated):
            read_exactly(source, 0, 5)


def test_concat_opens_only_what_is_read_and_lets_go_of_it():
    opened = []

    def open_one():
        source = BytesSource(b"ab")
        opened.append(weakref.ref(source))
        return source

    source = Concat([(2, open_one)] * 200_000)
    assert source.read(300_001, 200) == b"ba" * 100
    assert len(opened) == 101
    assert sum(reference() is not None for reference in opened) <= 4


def test_a_file_closes_with_its_source(tmp_path):
    (tmp_path / "file").write_bytes(DATA)
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(50):
        FileSource(tmp_path / "file").read(0, 1)
    assert len(os.listdir("/proc/self/fd")) <= before


def test_a_source_is_a_seekable_file():
    file, buffer = SourceFile(BytesSource(DATA)), bytearray(8)
    assert file.seek(-5, os.SEEK_END) == file.tell() == 995
    assert (file.readinto(buffer), buffer[:5], file.read()) == (5, DATA[-5:], b"")
    with pytest.raises(OSError, match="before the start"):
        file.seek(-1)
