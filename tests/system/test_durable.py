"""Every writer of local files syncs the file, and then the directory that names it."""

import os

import pytest

from ckptfs.adapters.sources import BytesSource
from ckptfs.daemon.pull.puller import Pull
from ckptfs.operations.copying.conversion import convert
from ckptfs.operations.copying.exporting import export
from ckptfs.operations.view import view_of
from ckptfs.system import durable
from ckptfs.writing.saver import NewFile, Saver
from tests.catalog.memory_runs import saved


@pytest.mark.parametrize("writer", ["store", "export a file", "export a tree", "convert", "pull"])
def test_each_new_name_is_synced(connect, tmp_path, monkeypatch, writer):
    store, out, synced, fsync = connect(str(tmp_path / "store")), tmp_path / "out", set(), os.fsync
    Saver(store).save({("m", "step-1", "deep", "a.pt"): NewFile(BytesSource(saved()))})
    Saver(store).save({("m", "step-1", "model.pt"): NewFile(BytesSource(saved()))})
    out.mkdir()
    (tmp_path / "in.pt").write_bytes(saved())

    def recorded(fd):
        inode = os.fstat(fd).st_ino
        synced.update((inode, name) for name in (os.listdir(fd) if os.path.isdir(fd) else [""]))
        fsync(fd)

    monkeypatch.setattr(os, "fsync", recorded)
    if writer == "store":
        connect(str(out / "store")).backend.put(".ckptfs/packs/a", [b"a"])
    elif writer == "convert":
        convert(tmp_path / "in.pt", out / "a.safetensors")
    elif writer == "pull":
        pull = Pull(store, str(out / "job"), ("m",), None, None)
        pull.pull(store.log.state.root)
        pull.close()
    else:
        export(view_of(store), ("runs", "m", *["step-1", "model.pt"] * (writer == "export a file")), str(out / "a/b"))
    paths = list(out.rglob("*"))
    assert any(path.is_file() for path in paths)
    assert [path for path in paths if (path.parent.stat().st_ino, path.name) not in synced] == []
    assert [path for path in paths if path.is_file() and (path.stat().st_ino, "") not in synced] == []


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    with pytest.raises(ZeroDivisionError), durable.whole_file(str(path), check=lambda: 1 / 0) as file:
        file.write(b"new")
    with pytest.raises(FileExistsError), durable.whole_file(str(path), overwrite=False) as file:
        file.write(b"new")
    assert (os.listdir(tmp_path), path.read_bytes()) == (["file"], b"old")
