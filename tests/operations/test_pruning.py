import itertools

import numpy as np
import pytest
import safetensors.numpy

from ckptfs.adapters.sources import BytesSource
from ckptfs.catalog.models import Models
from ckptfs.errors import Damaged
from ckptfs.operations import pruning
from ckptfs.operations.retention import Policy
from ckptfs.store.log.edits import Put
from ckptfs.store.log.entries import Directory, Symlink, find, walk
from ckptfs.store.verification import verify
from ckptfs.writing.saver import NewFile, Saver
from tests.catalog.memory_runs import Runs, saved, torch_saved

LAST = Policy(keep_last=1)


class Machine:
    clock = itertools.count(1)

    def __init__(self, store):
        self.store, self.saver = store, Saver(store)
        self.models = Models(self.saver.contents)

    def save(self, *names, data=None):
        for name in names:
            content = data or (b"{}" if name.endswith(".json") else saved("." + name.rpartition(".")[2]))
            self.saver.save({tuple(name.split("/")): NewFile(BytesSource(content), mtime_ns=next(self.clock) * 10**9)})

    def link(self, name, target):
        self.store.commit(lambda state: [Put(name.encode(), 0, Symlink(target.encode(), 0))])

    def prune(self, model="m", policy=LAST, **options):
        verdicts = pruning.carry_out(self.store, self.models, model, policy, **options)
        return [verdict.name for verdict in verdicts if not verdict.reason]

    def pin(self, step, pinned=True):
        pruning.set_pin(self.store, self.models, "m", step, pinned)

    def files(self):
        entries = walk(self.store.log.refresh().root)
        return sorted("/".join(path) for path, entry in entries if not isinstance(entry, Directory))


@pytest.fixture
def machine(connect, tmp_path):
    return Machine(connect(str(tmp_path / "store")))


def test_steps_go_in_one_commit_with_their_own_files_and_no_others(machine):
    machine.save("m/step-1.pt", "m/step-1.json", "m/2/model.pt", "m/best.pt", "m/notes.json", "m/3/model.pt")
    machine.save("m/step-4.pt", "m/step-4.json")
    before = machine.store.log.state.number
    assert machine.prune() == ["1", "2"]
    assert machine.store.log.state.number == before + 1
    assert machine.files() == ["m/3/model.pt", "m/best.pt", "m/notes.json", "m/step-4.json", "m/step-4.pt"]
    assert machine.prune() == machine.prune("absent") == []
    assert machine.store.log.state.number == before + 1


def test_a_shared_file_stays_and_is_pinned_for_as_long_as_any_of_its_steps(machine):
    machine.save("m/net-symbol.json", *(f"m/net-000{n}.params" for n in range(1, 5)))
    machine.pin(1)
    machine.pin(2)
    machine.pin(2, False)
    assert machine.prune() == ["2", "3"]
    assert find(machine.store.log.state.root, ("m", "net-symbol.json")).pinned
    machine.pin(1, False)
    assert not find(machine.store.log.state.root, ("m", "net-symbol.json")).pinned
    assert machine.prune() == ["1"]
    assert machine.files() == ["m/net-0004.params", "m/net-symbol.json"]


def test_a_step_stays_while_a_link_that_stays_leads_into_it(machine):
    machine.save(*(f"m/step-{n}/model.pt" for n in range(1, 7)))
    machine.link("m/best", "step-1")
    machine.link("served/model.pt", "../m/step-2/model.pt")
    machine.link("m/step-2/frozen.pt", "../step-3/model.pt")
    machine.link("m/step-4/frozen.pt", "../step-5/model.pt")
    assert machine.prune() == ["4", "5"]


def test_a_step_is_not_pruned_in_favour_of_one_that_lacks_its_files(machine):
    machine.save("m/step-1/model.pt", "m/step-1/optimizer.pt", "m/step-2/model.pt")
    assert machine.prune() == []
    machine.save("m/step-2/optimizer.pt")
    assert machine.prune() == ["1"]


def test_a_step_is_not_pruned_while_ranks_of_the_next_are_missing(machine):
    machine.save("m/step-1/rank0.pt", "m/step-1/rank1.pt", "m/step-2/rank0.pt")
    assert machine.prune() == []
    machine.save("m/step-2/rank1.pt")
    assert machine.prune() == ["1"]


def test_an_absolute_link_keeps_its_step(machine):
    machine.save(*(f"m/step-{n}/model.pt" for n in range(1, 5)))
    machine.link("m/best", "/scratch/job/step-1/")
    machine.link("served/model.pt", "/mnt/runs/m/step-2/model.pt")
    assert machine.prune() == ["3"]


def test_the_last_step_that_is_called_best_stays(machine):
    machine.save("m/best-step=1.pt", "m/best-step=2.pt", "m/step3.pt", "m/step4.pt", "m/step5.pt")
    assert machine.prune() == ["1", "3", "4"]


def test_a_step_whose_metric_cannot_be_read_is_not_taken_for_a_worse_one():
    runs = Runs({f"m/{step}.pt": torch_saved({"loss": step / 10}) for step in (1, 2, 3, 4)})
    runs.failures[find(runs.tree, ("m", "1.pt")).content.id] = Damaged("a chunk does not match its hash")
    verdicts = pruning.plan(runs.tree, runs.models, "m", Policy(keep_best=1, metric="loss"))
    assert [each.name for each in verdicts if not each.reason] == ["3"]


def test_a_step_that_verify_found_damaged_takes_no_sound_ones_place_until_it_is_healed(machine, tmp_path):
    rng = np.random.default_rng(0)
    files = {f"m/{step}.safetensors": safetensors.numpy.save({"w": rng.random(50_000)}) for step in (1, 2, 3)}
    for name, data in files.items():
        before = set((tmp_path / "store").glob(".ckptfs/packs/*"))
        machine.save(name, data=data)
    (pack,) = set((tmp_path / "store").glob(".ckptfs/packs/*")) - before
    with open(pack, "r+b") as file:
        file.seek(100_000)
        file.write(bytes(100))
    assert verify(machine.store).files == [("m", "3.safetensors")]
    assert machine.prune() == ["1"]
    machine.save("elsewhere.safetensors", data=files["m/3.safetensors"])
    assert machine.prune() == ["2"]


def test_unpinning_a_step_leaves_the_pin_of_a_step_that_it_links_to(machine):
    machine.save("base/step-1.pt", "m/step-1/model.pt")
    machine.link("m/step-1/frozen.pt", "../../base/step-1.pt")
    pruning.set_pin(machine.store, machine.models, "base", 1, True)
    machine.pin(1)
    machine.pin(1, False)
    root = machine.store.log.state.root
    assert find(root, ("base", "step-1.pt")).pinned and not find(root, ("m", "step-1", "model.pt")).pinned


def test_bare_numbers_are_pruned_only_in_the_model_that_was_named(machine):
    machine.save("m/sweep/1/model.pt", "m/sweep/2/model.pt", "m/a/step-1.pt", "m/a/step-2.pt", "more/step-1.pt")
    machine.save("more/step-2.pt")
    assert machine.prune() == []
    assert machine.prune(nested=True) == ["a/1"]
    assert machine.prune("m/sweep") == ["1"]


def test_the_best_step_is_found_by_what_a_trainer_logged(machine):
    for number, loss in enumerate([3, 1, "NaN", 2], 1):
        state = f'{{"global_step": {number}, "log_history": [{{"step": {number}, "eval_loss": {loss}}}]}}'
        machine.save(f"m/checkpoint-{number}/model.safetensors")
        machine.save(f"m/checkpoint-{number}/trainer_state.json", data=state.encode())
    assert machine.prune(policy=Policy(keep_best=1, metric="eval_loss")) == ["1", "3"]


def test_a_pin_that_wins_the_race_with_a_prune_holds(machine, connect, tmp_path, monkeypatch):
    machine.save("m/step-1.pt", "m/step-2.pt", "m/step-3.pt")
    other, backend = Machine(connect(str(tmp_path / "store"))), machine.store.backend
    create = backend.create

    def create_second(key, data):
        other.pin(1)
        return create(key, data)

    monkeypatch.setattr(backend, "create", create_second)
    assert machine.prune() == ["2"]
    assert machine.files() == ["m/step-1.pt", "m/step-3.pt"]
