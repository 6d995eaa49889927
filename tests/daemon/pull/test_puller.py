import itertools
import os
import shutil
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

from ckptfs.adapters.sources import BytesSource
from ckptfs.daemon.pull import placing
from ckptfs.daemon.pull.puller import Pull
from ckptfs.errors import NotFound
from ckptfs.store.log.edits import Put, Remove
from ckptfs.store.log.entries import Symlink
from ckptfs.writing.saver import NewFile, Saver
from tests.catalog.memory_runs import saved
from tests.syncing import local_files, write

ONE, TWO, THREE = (saved(w=np.full(3, n, np.float32)) for n in (1, 2, 3))


class Evaluator:
    def __init__(self, store, directory):
        self.store, self.dir = store, directory

    def save(self, files):
        for name, data in files.items():
            if isinstance(data, bytes):
                Saver(self.store).save({("m", *name.split("/")): NewFile(BytesSource(data))})
            else:
                path = f"m/{name}".encode()
                edit = Put(path, 0, Symlink(data.encode(), 0)) if data else Remove(path, 0)
                self.store.commit(lambda state, edit=edit: [edit])

    def pull(self, step=None, form=None):
        with closing(Pull(self.store, str(self.dir), ("m",), step, form)) as pull:
            pull.pull(self.store.log.state.root)
        return pull

    def files(self):
        return local_files(self.dir)


@pytest.fixture
def here(connect, tmp_path):
    return Evaluator(connect(str(tmp_path / "store")), tmp_path / "local" / "job")


def test_complete_steps_come_with_the_small_files_beside_them_and_only_once(here):
    files = {"step-1.pt": ONE, "step-2/model.pt": TWO, "a/b/best.pt": THREE, "config.json": b"{}", "latest": b"step-2"}
    here.save(files | {"step-3.pt": THREE[:-9], "train.log": b"x", "data/images": b"x"})
    assert (here.pull().pulled_steps, here.files()) == (3, files)
    assert here.pull().pulled_bytes == 0


def test_one_step_can_be_chosen(here):
    here.save({"step-1.pt": ONE, "step-2.pt": TWO, "step-3.pt": THREE[:-9], "checkpoint": b"step-2"})
    here.pull("1")
    assert list(here.files()) == ["step-1.pt"]
    shutil.rmtree(here.dir)
    here.pull("latest")
    assert here.files() == {"step-2.pt": TWO, "checkpoint": b"step-2"}
    for step, why in ("3", "not complete"), ("4", "no step"):
        with pytest.raises(NotFound, match=why):
            here.pull(step)


@pytest.mark.parametrize(
    ("name", "pointer", "text"),
    [
        ("global_step{}/mp_rank_00_model_states.pt", "latest", "global_step{}"),
        ("iter_000000{}/mp_rank_00/model_optim_rng.pt", "latest_checkpointed_iteration.txt", "{}"),
        ("model_000000{}.pth", "last_checkpoint", "model_000000{}.pth"),
        ("epoch_{}.pth", "last_checkpoint", "HERE/epoch_{}.pth"),
    ],
)
def test_a_pointer_names_a_step_that_was_pulled(here, name, pointer, text):
    steps = {name.format(step): data for step, data in enumerate([ONE, TWO, THREE[:-9]], 1)}
    here.save(steps | {pointer: text.format(3).replace("HERE", "/trainer").encode(), "epoch_3-unfinished": b""})
    for asked, named in ("1", 1), ("latest", 2), (None, 2):
        assert here.pull(asked).problems == {}
        assert here.files()[pointer] == text.format(named).replace("HERE", str(here.dir)).encode()
    assert "epoch_3-unfinished" not in here.files()


def test_each_form_loads_with_its_own_library(here):
    import h5py
    import safetensors.numpy
    import torch

    here.save({"step-2.pt": TWO})
    loaders = {
        "safetensors": lambda path: safetensors.numpy.load_file(path / "model.safetensors")["w"],
        "pt": lambda path: torch.load(path / "model.pt")["w"],
        "npz": lambda path: np.load(path / "model.npz")["w"],
        "h5": lambda path: h5py.File(path / "model.h5")["w"][:],
        "layers": lambda path: np.load(path / "layers/w.npy"),
    }
    for form in (*loaders, "params"):
        assert not here.pull(form=form).problems
    assert [load(here.dir / "2").tolist() for load in loaders.values()] == [[2, 2, 2]] * 5
    assert here.files()["2/model.params"] == saved(".params", w=np.full(3, 2, np.float32))


def test_a_step_with_no_model_is_reported_and_the_others_come(here):
    here.save({"step-1.pt": ONE, "step-2/generator.pt": ONE, "step-2/discriminator.pt": TWO})
    assert "no group" in str(here.pull(form="pt").problems["m/2"])
    assert list(here.files()) == ["1/model.pt"]


def test_nothing_of_a_step_shows_until_all_of_it_is_there(here, monkeypatch):
    here.save({"step-1/model.pt": ONE, "step-1/optimizer.pt": TWO})
    write_tree = placing.write_tree

    def fill_the_disk(directory, items, **options):
        write_tree(directory, dict(list(items.items())[:1]), **options)
        assert not (here.dir / "step-1").exists()
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(placing, "write_tree", fill_the_disk)
    assert list(here.pull().problems) == ["m/1"]
    assert os.listdir(here.dir) == []


def test_a_step_that_is_saved_again_is_replaced_and_the_users_files_in_it_stay(here):
    here.save({"step-1/model.pt": ONE, "step-1/old.pt": ONE})
    here.pull()
    write(here.dir, {"step-1/scores": b"mine"})
    here.save({"step-1/model.pt": TWO, "step-1/old.pt": None})
    here.pull()
    assert here.files() == {"step-1/model.pt": TWO, "step-1/scores": b"mine"}


KILLED_AT_A_RENAME = """
import os, sys
from ckptfs.cli import main
from ckptfs.daemon.pull import placing

left, can_exchange = int(sys.argv.pop(1)), sys.argv.pop(1) == "True"

def deadly(call):
    def counted(*arguments, **options):
        global left
        done = call(*arguments, **options)
        left -= bool(os.path.isabs(arguments[0]))
        return done if left else os._exit(9)
    return counted

os.rename = deadly(os.rename)
placing._exchange = deadly(placing._exchange) if can_exchange else lambda *names: False
main()
"""


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_pull_that_is_killed_at_any_rename_leaves_a_whole_step_with_the_users_files(here, can_exchange):
    mine = {"step-1/scores/a": b"mine", "step-1/link": "scores"}
    here.save(old := {"step-1/model.pt": ONE, "step-1/optimizer.pt": ONE})
    here.pull()
    write(here.dir, mine)
    arguments = ["sync", here.dir, here.store.backend.url, "--model=m", "--pull", "--once"]
    for count in itertools.count(1):
        here.save(new := dict.fromkeys(old, saved(w=np.full(3, 9 + count, np.float32))))
        command = [sys.executable, "-c", KILLED_AT_A_RENAME, str(count), str(can_exchange), *arguments]
        status = subprocess.run([*command, "--cache-dir", here.store.cache_dir], timeout=60).returncode
        if not can_exchange:
            Pull(here.store, str(here.dir), ("m",), None, None).close()
        assert {name: data for name, data in here.files().items() if name[0] != "."} in (old | mine, new | mine)
        assert (here.pull().problems, here.files()) == ({}, new | mine)
        if status != 9:
            break
        old = new
    assert (status, count) == (0, 3)


def test_no_local_change_is_overwritten(here):
    here.save({"step-1/model.pt": ONE, "step-1/optimizer.pt": ONE})
    here.pull()
    write(here.dir, {"step-1/model.pt": b"edited", "step-2.pt": b"mine"})
    before = here.files()
    here.save({"step-1/model.pt": TWO, "step-1/optimizer.pt": TWO, "step-2.pt": TWO, "step-3.pt": THREE})
    assert sorted(here.pull().problems) == ["m/1", "m/2"]
    assert here.files() == before | {"step-3.pt": THREE}


@pytest.mark.parametrize("local", [ONE, TWO])
def test_a_local_file_of_the_same_size_and_whole_second_is_compared(here, local):
    Saver(here.store).save({("m", "step-1.pt"): NewFile(BytesSource(ONE), mtime_ns=10**12)})
    write(here.dir, {"step-1.pt": local})
    os.utime(here.dir / "step-1.pt", (1000, 1000))
    assert list(here.pull().problems) == ([] if local == ONE else ["m/1"])


def test_nothing_is_written_outside_the_directory(here):
    outside = here.dir.parent / "outside"
    outside.mkdir(parents=True)
    write(here.dir, {"step-3": "../outside"})
    here.save({"step-1/model.pt": ONE, "step-1/out": str(outside), "step-1/up": "../../outside"})
    here.save({"step-1/frozen.pt": "../step-3/model.pt", "step-3/model.pt": THREE})
    here.save({"step-2/model.pt": TWO, "step-2/../../outside/x": b"x", "../outside/step-4.pt": ONE})
    assert len(here.pull().problems) == 3
    assert os.listdir(outside) == []
    assert here.files() == {"step-1/model.pt": ONE, "step-1/frozen.pt": THREE, "step-3": "../outside"}


def test_a_daemon_does_not_bring_back_what_its_user_deleted(here):
    with closing(Pull(here.store, str(here.dir), ("m",), None, None)) as pull:
        for name in "notes", "step-1.pt", "step-2.pt":
            shutil.rmtree(here.dir, ignore_errors=True)
            here.save({name: ONE if "." in name else b""})
            pull.work(lambda: False)
    assert here.files() == {"step-2.pt": ONE}


def test_a_link_to_a_step_comes_with_that_step(here):
    here.save({"step-1.pt": ONE, "step-2.pt": TWO, "best.pt": "step-1.pt", "last.pt": "step-2.pt"})
    here.pull("latest")
    assert here.files() == {"step-2.pt": TWO, "last.pt": TWO}
