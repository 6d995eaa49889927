import gc
import pickle
import sys
import zipfile

import fsspec
import numpy as np
import pytest

from ckptfs.errors import Unavailable, UsageError
from ckptfs.operations.pruning import set_pin
from ckptfs.store.log.edits import Put
from ckptfs.store.log.entries import Symlink
from tests.api.inspecting import head
from tests.syncing import write


@pytest.fixture
def files(store):
    return fsspec.filesystem("ckptfs", store=str(store), skip_instance_cache=True)


def test_a_file_saved_by_url_is_a_step(run, store, monkeypatch):
    monkeypatch.delenv("CKPTFS_STORE", raising=False)
    with pytest.raises(UsageError, match="CKPTFS_STORE"):
        fsspec.open("ckptfs://m/step-3.npz")
    monkeypatch.setenv("CKPTFS_STORE", str(store))
    with fsspec.open("ckptfs://m/step-3.npz", "wb") as file:
        np.savez(file, w=np.arange(4))  # seeks back
    assert run.tensor("w", 3).tolist() == [0, 1, 2, 3]
    with fsspec.open("ckptfs://m/step-3.npz") as file:
        assert zipfile.ZipFile(file).testzip() is None


def test_it_behaves_as_a_local_directory_does(files, tmp_path):
    def script(files, root):
        files.makedirs(f"{root}/empty")
        files.makedirs(f"{root}/a/b")
        files.pipe({f"{root}/a/b/x": b"hello", f"{root}/a/y [1]": b""})
        for line in ("one\n", "two\n"):
            with files.open(f"{root}/log", "a") as file:
                file.write(line)
        files.cp(f"{root}/a/b", f"{root}/copy", recursive=True)
        files.mv(f"{root}/a", f"{root}/moved", recursive=True)
        files.mv(f"{root}/log", f"{root}/copy")
        files.rm(f"{root}/moved/b", recursive=True)
        yield files.cat_file(f"{root}/copy/x", 1, -1), files.size(f"{root}/copy/log"), files.exists(f"{root}/a")
        yield {
            path.removeprefix(root): files.isdir(path) or files.cat_file(path)
            for path in files.find(root, withdirs=True)
        }
        for call in (
            lambda: files.open(f"{root}/none"),
            lambda: files.open(f"{root}/copy", "wb"),
            lambda: files.open(f"{root}/copy/x", "xb"),
            lambda: files.open(f"{root}/copy/x/y", "wb"),
            lambda: files.rmdir(f"{root}/copy"),
            lambda: files.rm_file(f"{root}/none"),
            lambda: files.makedirs(f"{root}/empty"),
        ):
            with pytest.raises(OSError) as caught:
                call()
            yield caught.value.errno

    assert list(script(files, "top")) == list(script(fsspec.filesystem("file"), str(tmp_path / "local")))
    files.get("top/copy", str(tmp_path / "got"), recursive=True)
    files.put(str(tmp_path / "got"), "back", recursive=True)
    assert pickle.loads(pickle.dumps(files)).cat("back/x") == b"hello"


def test_a_write_that_is_not_finished_stores_nothing(files, run):
    with pytest.raises(KeyError), files.open("m/a", "wb") as file:
        file.write(b"half")
        raise KeyError
    with pytest.raises(KeyError), files.transaction:
        files.pipe("m/b", b"whole")
        raise KeyError
    files.open("m/c", "wb").write(b"dropped")
    gc.collect()
    assert head(run).number == 0


def test_a_pin_holds(files, run):
    run.save(1, model={"w": np.ones(1)})
    set_pin(run.connection.saver.store, run.connection.models, "m", 1, True)
    for call in (lambda: files.rm("m", recursive=True), lambda: files.pipe("m/step-1/model.safetensors", b"")):
        with pytest.raises(PermissionError):
            call()


def test_an_outage_is_not_taken_for_a_missing_file(files, monkeypatch):
    def get(*arguments, **options):
        raise Unavailable("down")

    monkeypatch.setattr(files._connection.saver.store.backend, "get", get)
    with pytest.raises(Unavailable):
        files.exists("m/last.ckpt")


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize(
    ("source", "target", "after"),
    [
        ("x/*", "x/old/", ["x/old/a.pt", "x/old/d/b"]),
        ("x/*", "x/d", ["x/d/a.pt", "x/d/b"]),
        ("x/*.pt", "x/", ["x/a.pt", "x/d/b"]),
        ("x/a.pt", "x/", ["x/a.pt", "x/d/b"]),
        ("x/d", "x", ["x/a.pt", "x/d/b"]),
        ("x", "y", ["y/a.pt", "y/d/b"]),
        (["x/a.pt", "x/d"], "y", ["y/a.pt", "y/d/b"]),
    ],
)
def test_no_move_loses_a_file(files, store, external, source, target, after):
    for name, data in (("x/a.pt", b"1"), ("x/d/b", b"2")):
        if external:
            (store / name).parent.mkdir(parents=True, exist_ok=True)
            (store / name).write_bytes(data)
        else:
            files.pipe(name, data)
    with pytest.raises(OSError, match="Invalid argument"):
        files.mv("x", "x/inside", recursive=True)
    with pytest.raises(UsageError, match="maxdepth"):
        files.mv("x", "y", recursive=True, maxdepth=1)
    files.mv(source, target, recursive=True)
    assert {name: files.cat_file(name) for name in files.find("")} == dict(zip(after, (b"1", b"2"), strict=True))


def test_a_checkpoint_whose_block_fails_leaves_the_one_before(run, store):
    def save(**arrays):
        with fsspec.open("ckptfs://m/last.npz", "wb", store=str(store)) as file:
            np.savez(file, **arrays)

    try:
        raise KeyError
    except KeyError:  # a save because of a crash is no failed save
        save(w=np.ones(1), b=np.ones(1))
    with pytest.raises(TypeError, match="cannot pickle"):
        save(w=np.zeros(1), b=np.array([sys], object))
    assert run.tensor("w").tolist() == [1]


@pytest.mark.parametrize(("name", "old", "left"), [("a.pkl", b"1", b"1"), ("a.pt", None, None), ("a.log", None, b"2")])
def test_a_failed_block_stores_only_a_new_file_that_is_no_checkpoint(files, store, name, old, left):
    if old:
        files.pipe(name, old)
    with pytest.raises(KeyError), fsspec.open(f"ckptfs://{name}", "wb", store=str(store)) as file:
        file.write(b"2")
        raise KeyError
    assert (files.cat_file(name) if files.exists(name) else None) == left


def test_a_move_that_cannot_keep_every_file_moves_none(files):
    files.pipe({"a/x": b"1", "b/x": b"2"})
    for sources, error in (("*/x", FileExistsError), (["a/x", "none"], FileNotFoundError)):
        with pytest.raises(error):
            files.mv(sources, "c/")
    assert files.find("") == ["a/x", "b/x"]


def test_urls_and_the_filesystem_follow_the_variable_together(tmp_path, monkeypatch):
    for name in "ab":
        monkeypatch.setenv("CKPTFS_STORE", str(tmp_path / name))
        files = fsspec.filesystem("ckptfs")
        assert files is fsspec.open("ckptfs://x").fs
        files.pipe(name, b"1")
        assert files.find("") == [name]


def test_the_option_names_another_store_than_the_variable(files, store, tmp_path, monkeypatch):
    monkeypatch.setenv("CKPTFS_STORE", str(tmp_path / "other"))
    files.pipe("a", b"1")
    with fsspec.open("ckptfs://a", store=str(store)) as file:
        assert file.read() == b"1"


def test_appends_that_overlap_are_both_kept(files):
    files.pipe("log", b"0")
    with files.open("log", "ab") as outer:
        assert outer.tell() == 1
        with files.open("log", "ab") as inner:
            inner.write(b"1")
        outer.write(b"2")
    assert files.cat_file("log") == b"012"


def test_only_the_external_objects_on_the_way_are_listed(files, store, monkeypatch):
    write(store, {"data/deep/x": b"1", "m/old/a.pt": b"2", "m/b.pt": b"3"})
    opened = files._connection.saver.store
    listed, list_external = set(), opened.backend.list_external
    monkeypatch.setattr(
        opened.backend, "list_external", lambda prefix, deep: listed.add((prefix, deep)) or list_external(prefix, deep)
    )
    files.pipe("m/new", b"4")
    assert (files.ls("m", detail=False), files.cat_file("m/b.pt")) == (["m/b.pt", "m/new", "m/old"], b"3")
    files.mv("m/old", "m/older")
    assert files.cat_file("m/older/a.pt") == b"2"
    files.rm("m", recursive=True)
    assert files.ls("", detail=False) == ["data"]
    assert not any(prefix.startswith("data") or (deep and not prefix) for prefix, deep in listed)
    opened.commit(lambda state: [Put(b"link", 0, Symlink(b"data/deep/x", 0))])
    assert files.cat_file("link") == b"1"
