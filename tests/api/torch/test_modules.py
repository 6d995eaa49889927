import argparse
import collections
import copy

import pytest

from ckptfs.errors import FormatError, NotFound, UsageError
from tests.api.inspecting import assert_same, fetched, step_of, stored


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


def job(torch, kind="AdamW", lr=0.1, steps=0, width=4):
    nn = torch.nn
    model = nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Linear(width, 2))
    groups = [{"params": model[0].parameters()}, {"params": model[1:].parameters(), "lr": lr / 2}]
    optimizer = getattr(torch.optim, kind)(groups, lr=lr, **({"momentum": 0.9} if kind == "SGD" else {}))
    objects = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3]),
        "scaler": torch.amp.GradScaler("cpu", growth_interval=1),
        "rng": torch.Generator().manual_seed(1),
    }
    train(torch, steps, **objects)
    return objects


def train(torch, steps, model, optimizer, scheduler, scaler, rng):
    for _ in range(steps):
        optimizer.zero_grad()
        scaler.scale(model(torch.randn(5, 3, generator=rng)).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()


def states(objects):
    found = {name: it.get_state() if name == "rng" else it.state_dict() for name, it in objects.items()}
    found["optimizer"]["param_groups"] = [dict(sorted(it.items())) for it in found["optimizer"]["param_groups"]]
    return copy.deepcopy(found)


@pytest.mark.parametrize("kind", ["AdamW", "SGD", "Adafactor", "Adagrad"])
@pytest.mark.parametrize("taken", [0, 1])
def test_training_continues_bit_for_bit(torch, run, kind, taken):
    first, second = job(torch, kind, steps=2), job(torch, kind, lr=0.7, steps=taken)
    run.save(2, **first)
    run.load(2, **second)
    for objects in (first, second):
        train(torch, 2, **objects)
    assert_same(states(second), states(first))


def test_models_shows_the_layers_and_names_the_optimizers_state(torch, run):
    objects = job(torch, steps=1)
    run.save(1, **objects)
    step = step_of(run, 1)
    assert list(step.arrays()) == list(objects["model"].state_dict())
    assert "state.0.weight.exp_avg" in step.arrays("optimizer")
    assert (step.complete, step.grouping.problems) == (True, {})


def test_tensors_of_any_dtype_and_layout_come_back(torch, run):
    base = torch.randn(4, 6)
    state = {
        "bf16": base.bfloat16(),
        "transposed": base.T,
        "one": base[:1, 2],
        "expanded": base[0].expand(3, 6),
        "conjugate": torch.randn(2, dtype=torch.complex128).conj(),
        "empty": torch.empty(0, 3, dtype=torch.int16),
        "flag": torch.tensor(True),
        "sparse": base.relu().to_sparse(),
        3: (torch.bfloat16, torch.device("cpu")),
    }
    state["tied"] = state["bf16"].detach()
    run.save(1, state=state, fp8=base.to(torch.float8_e4m3fn))
    found = run.read("state")
    assert_same(found, state)
    assert found["tied"] is found["bf16"]
    assert run.read("fp8").float().equal(base.to(torch.float8_e4m3fn).float())
    with pytest.raises(UsageError, match=r"'state.w': it has no values"):
        run.save(2, state={"w": torch.empty(2, device="meta")})


def tied(torch):
    model = torch.nn.Sequential(torch.nn.Embedding(4000, 64), torch.nn.Linear(64, 4000, bias=False)).bfloat16()
    model[1].weight = model[0].weight
    return model


def test_tied_weights_stay_tied_and_are_stored_once(torch, run, store, natively):
    from safetensors.torch import save_model

    first, second, third = tied(torch), tied(torch), tied(torch).float()
    run.save(1, model=first)
    run.load(model=second)
    assert second[1].weight is second[0].weight and second[0].weight.equal(first[0].weight)
    assert list(step_of(run, 1).arrays()) == ["0.weight", "1.weight"]
    assert stored(store) < first[0].weight.nbytes
    natively(lambda directory: save_model(first, directory / "step-2.safetensors"))  # keeps one name
    run.load(2, model=third)
    assert third[1].weight.equal(first[0].weight.float())


@pytest.mark.parametrize("file", ["", "step-1.pt", "step-1-legacy.pt", "step-1.safetensors"])
def test_a_subset_of_the_layers_fetches_just_those(torch, run, machine, natively, file):
    def layers(names):
        return torch.nn.ModuleDict({name: torch.nn.Linear(1024, 512) for name in names})

    def write(directory):
        from safetensors.torch import save_file

        if file.endswith(".pt"):
            torch.save(whole.state_dict(), directory / file, _use_new_zipfile_serialization="legacy" not in file)
        else:
            save_file(whole.state_dict(), directory / file)

    whole, part, cold = layers("abcdefghij"), layers("bcdeh"), machine()
    natively(write) if file else run.save(1, model=whole)
    cold.load(model=part)
    assert all(part[name].weight.equal(whole[name].weight) for name in part)
    assert fetched(cold) < 5 * whole["a"].weight.nbytes


@pytest.mark.parametrize("is_external", [False, True])
def test_a_value_of_a_native_step_fetches_no_tensors(torch, machine, natively, store, is_external):
    def write(directory):
        directory.mkdir(parents=True, exist_ok=True)
        torch.save({"model": {str(at): torch.randn(400_000) for at in range(20)}, "epoch": 3}, directory / "step-1.pt")

    write(store / "m") if is_external else natively(write)
    cold = machine()
    assert cold.read("epoch") == 3
    assert cold.connection.saver.store.fetched_bytes < (3 << 20 if is_external else 50_000)


@pytest.mark.parametrize("native", [False, True])
def test_a_load_caches_the_weights_and_not_the_optimizer(torch, run, machine, natively, native):
    def new():
        model = torch.nn.ModuleDict({"optimized": torch.nn.Linear(1024, 1024), "head": torch.nn.Linear(1024, 256)})
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    saved, cold = new(), machine()
    for parameter in saved["model"].parameters():
        parameter.grad = torch.randn_like(parameter)
    saved["optimizer"].step()
    state = {name: each.state_dict() for name, each in saved.items()}
    natively(lambda at: torch.save(state, at / "step-1.pt")) if native else run.save(1, **saved)
    weights, counts = sum(each.nbytes for each in state["model"].values()), []
    for _ in range(2):
        cold.load(1, **(loaded := new()))
        assert_same(loaded["optimizer"].state_dict(), state["optimizer"])
        counts.append(fetched(cold))
    assert weights <= cold.connection.saver.store.cache.size < 1.1 * weights
    assert counts[0] < 3 * weights
    assert counts[1] - counts[0] < 2 * weights


def test_a_misfit_is_named_and_changes_nothing(torch, run):
    run.save(1, **job(torch, steps=1))
    for objects, error, message in [
        (job(torch, width=5), UsageError, r"'model.0.weight' has the shape \(5, 3\) here, and \(4, 3\)"),
        (job(torch, "SGD"), UsageError, "another kind of optimizer"),
        (
            job(torch) | {"model": torch.nn.Sequential(*job(torch)["model"], torch.nn.PReLU())},
            NotFound,
            "model.3.weight",
        ),
    ]:
        before = states(objects)
        with pytest.raises(error, match=message):
            run.load(**objects)
        assert_same(states(objects), before)
    with pytest.raises(UsageError, match=r"'optimizer.state.0.weight.exp_avg' has the shape"):
        run.load(optimizer=job(torch, width=5)["optimizer"])


def test_wrappers_lazy_layers_and_extra_state(torch, run):
    class Counting(torch.nn.Linear):
        calls = None

        def get_extra_state(self):
            return {"calls": self.calls}

        def set_extra_state(self, state):
            self.calls = state["calls"]

    first = torch.nn.Sequential(torch.nn.Linear(2, 3), Counting(3, 1))
    second = torch.nn.Sequential(torch.nn.LazyLinear(3), Counting(3, 1))
    first[1].calls = 4
    run.save(1, model=torch.nn.DataParallel(first))
    run.load(model=second)
    assert_same(second.state_dict(), first.state_dict())


def write_one_file(torch, state, directory):
    torch.save({**state, "args": argparse.Namespace(lr=1), "epoch": 3}, directory / "step-2.pt")


def write_legacy_names(torch, state, directory):
    state["model"] = collections.OrderedDict((f"module.{name}", value) for name, value in state["model"].items())
    named = {f"{name}_state_dict": value for name, value in state.items()}
    torch.save(named, directory / "ckpt_2.pth", _use_new_zipfile_serialization=False)


def write_trainer_files(torch, state, directory):
    from safetensors.torch import save_file

    (directory / "checkpoint-2").mkdir()
    save_file(state.pop("model"), directory / "checkpoint-2/model.safetensors")
    for name, value in state.items():
        torch.save(value, directory / f"checkpoint-2/{name}.pt")


def write_lightning_keys(torch, state, directory):
    lists = {"optimizer_states": [state.pop("optimizer")], "lr_schedulers": [state.pop("scheduler")]}
    torch.save({"state_dict": state.pop("model"), **lists, **state}, directory / "epoch=0-step=2.ckpt")


@pytest.mark.parametrize("write", [write_one_file, write_legacy_names, write_trainer_files, write_lightning_keys])
def test_a_step_that_torch_saved_loads(torch, run, natively, write):
    first, second = job(torch, steps=2), job(torch, lr=0.7)
    natively(lambda directory: write(torch, states(first), directory))
    assert run.load(**second) == 2
    assert_same(states(second), states(first))


@pytest.mark.parametrize("name", ["optimizer", "scheduler"])
def test_the_only_torch_file_beside_the_weights_goes_by_its_name(torch, run, natively, name):
    first, second = job(torch, steps=2), job(torch, lr=0.7)
    natively(
        lambda directory: write_trainer_files(torch, {key: states(first)[key] for key in ("model", name)}, directory)
    )
    run.load(model=second["model"], **{name: second[name]})
    assert_same(states(second)[name], states(first)[name])


@pytest.mark.parametrize(("saved", "here"), [("AdamW", "SGD"), ("AdamW", "Adamax"), ("Adamax", "RAdam")])
def test_another_kind_of_optimizer_is_refused_with_its_default_settings_too(torch, run, saved, here):
    objects = job(torch, saved, steps=1)
    run.save(1, **objects)
    other = getattr(torch.optim, here)([{"params": group["params"]} for group in objects["optimizer"].param_groups])
    with pytest.raises(UsageError, match="another kind of optimizer"):
        run.load(optimizer=other)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_step_that_torch_distributed_saved_loads_in_one_process(torch, run, natively):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict

    first, second = job(torch, steps=2), job(torch, lr=0.7)
    state = dict(zip(("model", "optimizer"), get_state_dict(first["model"], first["optimizer"]), strict=True))
    natively(lambda directory: dcp.save(state, checkpoint_id=directory / "step-2"))
    run.load(model=second["model"], optimizer=second["optimizer"])
    for name in state:
        assert_same(states(second)[name], states(first)[name])


def test_a_pickled_object_is_not_run(torch, run, natively):
    natively(lambda directory: write_one_file(torch, states(job(torch)), directory))
    assert run.read("epoch") == run.metadata()["epoch"] == 3
    with pytest.raises(FormatError, match=r"argparse\.Namespace, and ckptfs runs no pickle"):
        run.read("args")
    with pytest.raises(NotFound, match="has no 'ema'"):
        run.load(ema=job(torch)["model"])


def test_the_save_after_a_load_is_a_delta(torch, run, machine, store):
    model, resumed = torch.nn.Linear(1024, 1024).bfloat16(), machine()
    run.save(1, model=model)
    resumed.load(model=model)
    before = stored(store)
    model.weight.data[:, ::50] *= 1.01
    resumed.save(2, model=model)
    assert stored(store) - before < before / 5


def test_sparse_momentum_that_torch_saved_goes_on_as_it_would_have(torch, run, natively):
    def make():
        model = torch.nn.Embedding(10, 3, sparse=True)
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)}

    def train(model, optimizer):
        optimizer.zero_grad()
        model(torch.tensor([1, 7, 1])).square().sum().backward()
        optimizer.step()

    first, second = make(), make()
    train(**first)
    natively(lambda at: torch.save({name: it.state_dict() for name, it in first.items()}, at / "step-1.pt"))
    run.load(**second)
    train(**first)
    train(**second)
    assert second["model"].weight.equal(first["model"].weight)


def test_weights_that_are_tied_only_here_are_refused(torch, run):
    first, second = tied(torch), tied(torch)
    first[1].weight = torch.nn.Parameter(first[0].weight + 1)
    run.save(1, model=first)
    with pytest.raises(UsageError, match=r"'model\.0\.weight' and 'model\.1\.weight' are one tensor"):
        run.load(model=second)


def test_plain_values_that_torch_saved_come_back_as_they_were(torch, run, natively):
    keys = {None: 1, b"\xff": 2, (1, ("a",)): 3, 2**70: 4}
    plain = [keys, {1, 2}, b"", 1j, collections.deque([1, 2], 3), collections.Counter(a=2)]
    state = {"model": {"w": torch.ones(1)}, "plain": plain, "by_tensor": {torch.ones(1): 1}}
    natively(lambda directory: torch.save(state, directory / "step-1.pt"))
    assert_same(run.read("plain"), plain)
    with pytest.raises(FormatError, match="keys are not plain values"):
        run.read("by_tensor")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_lists_and_integer_keys_that_torch_distributed_flattened_come_back(torch, run, natively):
    import torch.distributed.checkpoint as dcp

    class Reversing(dcp.DefaultSavePlanner):
        """Ranks share out the items that all of them have, so the index lists them in any order."""

        def create_local_plan(self):
            plan = super().create_local_plan()
            plan.items.reverse()
            return plan

    first, second = job(torch, steps=2), job(torch, lr=0.7)
    natively(lambda directory: dcp.save(states(first), checkpoint_id=directory / "step-2", planner=Reversing()))
    run.load(**second)
    for objects in (first, second):
        train(torch, 2, **objects)
    assert second["scheduler"].get_last_lr() == first["scheduler"].get_last_lr()
    assert_same(states(second)["model"], states(first)["model"])
