import random
import struct
import zipfile

import pytest

from ckptfs.adapters.containers import zip_reader, zip_writer
from ckptfs.adapters.sources import BytesSource, SourceFile, blocks
from ckptfs.errors import FormatError, Truncated
from tests.adapters.reading import Recording, layout_of, unzipped, zipped

CONTENTS = {"a": b"alpha" * 100, "empty": b"", "dir/\u00e9": b"beta"}


def read_all(source):
    return {entry.name: b"".join(blocks(zip_reader.open_member(source, entry))) for entry in zip_reader.members(source)}


def written(contents, align=1):
    data = list(contents.values())
    return zip_writer.write(list(map(len, data)), list(contents).__getitem__, lambda at: BytesSource(data[at]), align)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("zip64_from", [1 << 31, 10])
def test_members_are_found_and_read(method, zip64_from, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", zip64_from)
    assert read_all(BytesSource(zipped(CONTENTS, method) + b"trailing")) == CONTENTS


def test_an_unfinished_zip_is_truncated_even_where_it_ends_in_another_zip():
    inner = zipped(CONTENTS)
    data = zipped({"inner.zip": inner})
    for length in range(len(data)):
        with pytest.raises(Truncated):
            zip_reader.members(BytesSource(data[:length]))


def test_a_deflated_member_reads_in_any_order_and_once_in_order():
    rng = random.Random(0)
    plain = rng.randbytes(1 << 20) + bytes(2 << 20) + rng.randbytes(99_999)
    file = Recording(zipped({"a": plain}, zipfile.ZIP_DEFLATED))
    source = zip_reader.open_member(file, zip_reader.members(file)[0])
    assert b"".join(source.read(at, 4096) for at in range(0, source.size, 4096)) == plain
    assert file.total < 2 * file.size
    for offset in (rng.randrange(len(plain)) for _ in range(30)):
        assert source.read(offset, 300_000) == plain[offset : offset + 300_000]


@pytest.mark.parametrize(
    ("field", "value", "reason"),
    [(0, 0, "directory is damaged"), (8, 1, "encrypted"), (20, 7, "is damaged"), (42, 3, "is damaged")],
)
def test_a_damaged_directory_is_refused(field, value, reason):
    data = bytearray(zipped(CONTENTS))
    struct.pack_into("<H", data, data.index(zip_reader.CENTRAL_MAGIC) + field, value)
    with pytest.raises(FormatError, match=reason):
        zip_reader.members(BytesSource(bytes(data)))


def test_members_that_overlap_or_cannot_be_inflated_are_refused():
    data = bytearray(zipped(CONTENTS))
    struct.pack_into("<2I", data, data.index(zip_reader.CENTRAL_MAGIC) + 20, 590, 590)
    with pytest.raises(FormatError, match="overlap"):
        zip_reader.members(BytesSource(bytes(data)))
    with pytest.raises(FormatError, match="other than deflate"):
        read_all(BytesSource(zipped(CONTENTS, zipfile.ZIP_BZIP2)))
    for deflated, size, reason in [(b"\xff" * 9, 9, "damaged"), (b"\3\0", 9, "shorter"), (b"\3\0", 1 << 40, "shorter")]:
        with pytest.raises(FormatError, match=reason):
            zip_reader.inflated(BytesSource(deflated), size).read(0, 1)


@pytest.mark.parametrize("zip64_from", [0xFFFFFFFF, 100])
def test_a_written_zip_is_aligned_and_passes_its_checksums(zip64_from, monkeypatch):
    monkeypatch.setattr(zip_writer, "_ZIP64_FROM", zip64_from)
    source = written(CONTENTS, align=64)
    assert zipfile.ZipFile(SourceFile(source)).testzip() is None
    assert unzipped(b"".join(blocks(source))) == read_all(source) == CONTENTS
    assert all(entry.offset % 64 == 0 for entry in zip_reader.members(source))


def test_writing_reads_each_member_once_and_only_on_demand():
    member = Recording(bytes(3 << 20))
    source = zip_writer.write([member.size], lambda _: "a", lambda _: member)
    assert source.read(0, 31).endswith(b"a") and not member.reads
    for offset in range(0, source.size, 100_000):
        source.read(offset, 100_000)
    assert member.total == member.size


def test_a_zip_may_have_more_than_65535_members():
    source = written({str(number): b"" for number in range(66_000)})
    assert len(zipfile.ZipFile(SourceFile(source)).namelist()) == 66_000


@pytest.mark.parametrize("name", ["a\0b", "\ud800", "x" * 70_000], ids=["nul", "surrogate", "long"])
def test_a_name_that_a_zip_would_change_is_refused(name):
    with pytest.raises(FormatError, match="cannot hold the name"):
        written({name: b""})


@pytest.mark.parametrize("members", [{}, CONTENTS, {"data.pkl": b"N."}, {"readme": b"", "a.npy": b""}])
def test_an_ordinary_zip_is_no_checkpoint(members):
    assert layout_of(zipped(members)).format == ""
