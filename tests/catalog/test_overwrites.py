import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from ckptfs.store.log.edits import Put, SetAttributes, apply
from tests.catalog.memory_runs import Runs, saved, torch_saved


class Step:
    """The step m/1, written file by file as commits do it. Times are in seconds."""

    def __init__(self):
        self.runs = Runs()

    def write(self, name, data, at, committed=None):
        file = replace(self.runs.file(data), mtime_ns=int(at * 1e9))
        self.runs.tree = apply(self.runs.tree, Put(f"m/step-1/{name}".encode(), 0, file), committed or at)

    def touch(self, name, at):
        self.runs.tree = apply(self.runs.tree, SetAttributes(f"m/step-1/{name}".encode(), 0, mtime_ns=int(at * 1e9)))

    @property
    def found(self):
        return self.runs.models.step(self.runs.tree, "m", 1)


def test_a_rank_that_dies_while_a_distributed_checkpoint_is_overwritten_leaves_it_incomplete(mount, tmp_path):
    mounted = mount(store=tmp_path / "store")
    steps = [mounted.runs / f"m/step-{step}" for step in (1, 2)]
    script = Path(__file__).with_name("overwriting_job.py")
    subprocess.run([sys.executable, "-Wignore", script, tmp_path / "rendezvous", *steps], check=True, timeout=120)
    assert mounted.latest("m") == steps[0]
    (reason,) = mounted.index("m/2")["incomplete"]
    assert reason.startswith("__0_0.distcp is of a later save than __1_0.distcp") and "`touch` .metadata" in reason
    os.utime(steps[1] / ".metadata")
    assert mounted.latest("m") == steps[1]


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    """Two versions of a distributed checkpoint of two files."""
    import torch
    import torch.distributed.checkpoint as dcp

    found = []
    for value in 1.0, 2.0:
        directory = tmp_path_factory.mktemp("dcp")
        writer = dcp.FileSystemWriter(directory, thread_count=2)
        with pytest.warns(UserWarning, match="torch.distributed is"):
            dcp.save({name: torch.full((9,), value) for name in "ab"}, storage_writer=writer, no_dist=True)
        found.append({path.name: path.read_bytes() for path in directory.iterdir()})
    assert sorted(found[0]) == [".metadata", "__0_0.distcp", "__0_1.distcp"]
    return found


@pytest.mark.parametrize("pause", [0.001, 60])
def test_a_copy_in_any_order_is_whole_even_over_an_older_one(saves, pause):
    for orders in itertools.product(itertools.permutations(saves[0]), repeat=2):
        step, clock = Step(), itertools.count(1000, pause)
        for files, order in zip(saves, orders, strict=True):
            for name in order:
                step.write(name, files[name], next(clock))
            assert (step.found.incomplete, step.found.mixed) == ([], "")


@pytest.mark.parametrize(("late", "complete"), [(1.5, True), (600, False)])
def test_files_that_were_not_seen_being_written_go_by_what_a_copy_could_explain(saves, late, complete):
    step = Step()
    for name, at in ("__0_1.distcp", 1000), (".metadata", 1001), ("__0_0.distcp", 1001 + late):
        step.write(name, saves[0][name], at, committed=9000)
    assert step.found.complete == complete


@pytest.mark.parametrize(
    "names",
    [
        ("model.pt", "optimizer.pt"),
        ("optimizer.pt", "model.pt"),
        ("state_rank0.pt", "state_rank1.pt"),
        ("mp_rank_01/model_optim_rng.pt", "mp_rank_00/model_optim_rng.pt"),
    ],
)
def test_a_save_that_replaced_only_its_first_file_is_mixed_until_the_other_is_touched(names):
    step = Step()
    for start in 100, 200:
        for at, name in enumerate(names, start):
            step.write(name, saved(w=at), at)
        assert step.found.mixed == ""
    step.write(names[0], saved(w=300), 300)
    assert step.found.complete
    assert step.found.mixed.startswith(f"{names[0]} was saved again, and {names[1]} was not")
    step.touch(names[1], 310)
    assert step.found.mixed == ""


def test_a_model_with_no_number_is_mixed_if_the_optimizer_beside_it_is_of_another_save():
    runs = Runs()

    def write(name, at):
        runs.tree = apply(runs.tree, Put(f"m/{name}".encode(), 0, replace(runs.file(saved(w=at)), mtime_ns=at)))
        return runs.models.step(runs.tree, "m", "model").mixed

    for name, at in ("model.pt", 100), ("optimizer.pt", 101), ("best.pt", 102), ("best.pt", 150):
        assert write(name, at) == ""
    assert write("model.pt", 200).startswith("model.pt was saved again, and optimizer.pt was not")
    assert write("optimizer.pt", 201) == ""


def test_a_file_that_was_cut_short_in_between_counts_as_replaced_once():
    step = Step()
    for at, (name, data) in enumerate([("model.pt", saved(w=1)), ("optimizer.pt", saved(w=1))], 100):
        step.write(name, data, at)
    for at, data in enumerate([b"", saved(w=2)[:-30], saved(w=2)], 200):
        step.write("model.pt", data, at)
    file = step.found.files["model.pt"]
    assert (file.rewrites, file.replaced_ns) == (1, 100 * 10**9)


def test_editing_a_layer_or_a_note_mixes_nothing():
    step, names = Step(), ["layers/h.0.weight.npy", "layers/h.1.weight.npy", "optimizer.pt", "notes.txt"]
    for at, name in [*enumerate(names, 100), (200, names[0]), (201, names[3])]:
        step.write(name, saved(Path(name).suffix, w=at) if name != names[3] else b"%d" % at, at)
    assert step.found.mixed == ""


def test_weights_that_are_saved_again_unchanged_mix_nothing(mount, tmp_path):
    """As `save_state` and then `save_pretrained` do."""
    mounted = mount(store=tmp_path / "store")
    for step in 1, 2:
        (directory := mounted.runs / f"m/step-{step}").mkdir(parents=True)
        for name in "model.pt", "optimizer.pt", "model.pt":
            (directory / name).write_bytes(saved(w=step))
        os.utime(directory / "model.pt", (4e9, 4e9))
    assert mounted.latest("m") == directory


@pytest.mark.parametrize(("recorded", "is_mixed"), [(100, False), (101, False), (200, True)])
def test_files_that_record_different_steps_are_mixed(recorded, is_mixed):
    import torch

    step = Step()
    step.write("model.pt", torch_saved({"model": {"w": torch.ones(1)}, "step": recorded}), 10)
    step.write("optimizer.pt", torch_saved({"optimizer": {"m": torch.ones(1)}, "step": 100}), 11)
    assert ("model.pt records step 200 and optimizer.pt step 100" in step.found.mixed) == is_mixed
    step.touch("optimizer.pt", 60)
    assert step.found.mixed == ""
