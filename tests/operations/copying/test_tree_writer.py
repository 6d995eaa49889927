import os

import pytest

from ckptfs.adapters.sources import BytesSource
from ckptfs.errors import Damaged, UsageError
from ckptfs.operations.copying.tree_writer import OutputFile, write_tree
from ckptfs.store.log.entries import Directory, Symlink


def copy(data, mode=0o644, mtime_ns=10**18):
    return OutputFile(len(data), mode, mtime_ns, lambda: BytesSource(data))


@pytest.fixture
def dest(tmp_path):
    (tmp_path / "dest").mkdir()
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside" / "kept").write_bytes(b"kept")
    yield tmp_path / "dest"
    assert {file.name: file.read_bytes() for file in (tmp_path / "outside").iterdir()} == {"kept": b"kept"}


def test_bytes_modes_times_and_links_are_kept(dest):
    large, counts, odd = os.urandom(5 << 20), [], os.fsdecode(b"\xff\n" + b"x" * 253)
    items = {
        ("a",): Directory(0o550, 3 * 10**17),
        ("a", "b", "large"): copy(large, 0o4750, 123_456_789_123),
        ("a", odd): copy(b""),
        ("empty",): Directory(0o700, 10**18),
        ("link",): Symlink(b"a/b/large", 10**18),
    }
    write_tree(str(dest), items, advance=counts.append)
    assert (dest / "link").read_bytes() == large and sum(counts) == len(large)
    found = {name: (dest / name).lstat() for name in ("a", "a/b/large", "empty", "link")}
    assert [status.st_mode & 0o7777 for status in found.values()] == [0o550, 0o750, 0o700, 0o777]
    assert [status.st_mtime_ns for status in found.values()] == [3 * 10**17, 123_456_789_123, 10**18, 10**18]
    assert sorted(os.listdir(dest / "a")) == ["b", odd]


def test_nothing_is_written_if_a_file_is_in_the_way(dest):
    (dest / "b").write_bytes(b"old")
    items = {("a",): copy(b"1"), ("b",): copy(b"2")}
    with pytest.raises(FileExistsError, match="dest/b"):
        write_tree(str(dest), items)
    assert os.listdir(dest) == ["b"]
    write_tree(str(dest), items, overwrite=True)
    assert (dest / "b").read_bytes() == b"2"


@pytest.mark.parametrize("path", [("..", "outside", "new"), ("../outside/new",), ("", "x"), ("a", "."), ("a\0",)])
def test_a_name_that_is_no_file_name_is_refused(dest, path):
    with pytest.raises(UsageError, match="cannot be the path"):
        write_tree(str(dest), {path: copy(b"x")}, overwrite=True)


def test_links_in_the_destination_are_never_followed(dest):
    write_tree(str(dest), {("dir",): Symlink(b"../outside", 1), ("file",): Symlink(b"../outside/kept", 1)})
    for items in ({("dir", "new"): copy(b"x")}, {("dir",): Directory()}):
        with pytest.raises(NotADirectoryError, match="dest/dir"):
            write_tree(str(dest), items, overwrite=True)
    write_tree(str(dest), {("file",): copy(b"new")}, overwrite=True)
    assert not (dest / "file").is_symlink()


def test_only_files_and_links_are_overwritten(dest):
    os.mkfifo(dest / "pipe")
    (dest / "directory").mkdir()
    for name, reason in (("pipe", "Not a regular file"), ("directory", "Is a directory")):
        with pytest.raises(OSError, match=reason):
            write_tree(str(dest), {(name,): copy(b"x")}, overwrite=True)


def test_a_failed_copy_leaves_the_old_file_and_no_other(dest):
    def fail():
        raise Damaged("gone")

    (dest / "a").write_bytes(b"old")
    with pytest.raises(Damaged):
        write_tree(str(dest), {("a",): OutputFile(3, 0o644, 1, fail)}, overwrite=True)
    assert {file.name: file.read_bytes() for file in dest.iterdir()} == {"a": b"old"}
