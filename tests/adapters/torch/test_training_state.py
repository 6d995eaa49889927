import argparse
import collections

import numpy as np
import pytest

from tests.adapters.reading import assert_same, layout_of, saved, unzipped, values_of, zipped

W = np.ones(1)
WEIGHTS = {"w": W}
ADAM = {"state": {0: {"m": W}}, "param_groups": [{"lr": 0.1}]}


def names(data):
    return [f"{tensor.group}:{tensor.name}" for tensor in layout_of(data).tensors]


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        (W, ":"),
        ([W, W], ":0 :1"),
        ({"w": W, "model": W, "epoch": 1}, ":w :model"),
        ({"a.w": W, "a._extra_state": {"x": W}}, ":a.w :a._extra_state.x"),
        ({"a.w": W, "optimizer": ADAM}, "optimizer:state.0.m model:a.w"),
        ({"model": WEIGHTS, "optimizer": ADAM, "ema": WEIGHTS}, "model:w optimizer:state.0.m ema:w"),
        ({"model_state_dict": WEIGHTS, "adam": ADAM, "rng": W}, "model:w optimizer:state.0.m rng:rng"),
        ({"state_dict": WEIGHTS, "model": "resnet", "optimizer_states": [ADAM]}, "model:w optimizer:0.state.0.m"),
        ({"model": WEIGHTS, "net": WEIGHTS}, "model_:w net:w"),
        ({"g": WEIGHTS, "d": WEIGHTS, "og": ADAM, "od": ADAM}, "g:w d:w og:state.0.m od:state.0.m"),
        ({"state": {"model": WEIGHTS, "optimizers": [ADAM]}, "rng": [W]}, "model:w optimizer:0.state.0.m rng:0"),
        (ADAM, "optimizer:state.0.m"),
        ({"model": {"": W}, "rng": W}, "model: rng:rng"),
        ((WEIGHTS, ADAM), "0:w optimizer:state.0.m"),
        (argparse.Namespace(net=WEIGHTS), "model:w"),
        ({"model": {"a.b": W, "a": {"b": W}, "a.b~2": W, (1, "x"): W}}, "model:a.b model:a.b~3 model:a.b~2 model:1.x"),
        ({"\ud800": W}, ":\\ud800"),
        ({"module": WEIGHTS, "ds_version": "0.14", "mp_world_size": 1}, "model:w"),
        ({"module": WEIGHTS, "ds_version": "0.14", "mp_world_size": 2}, "local_shards:w"),
        ({"module": {"w": np.ones(0)}, "param_shapes": [{"w": (2, 2)}]}, "local_shards:w"),
        ({"optimizer_state_dict": {"fp32_flat_groups": [W]}, "ds_version": "0.14"}, "optimizer:fp32_flat_groups.0"),
    ],
)
def test_tensors_are_grouped_and_named(state, expected):
    assert names(saved(state)) == expected.split()


@pytest.mark.parametrize("options", [{}, {"_use_new_zipfile_serialization": False}])
def test_a_pickled_module_gives_its_state_dict_and_keeps_the_rest_apart(options):
    import torch

    shared = torch.nn.Linear(2, 2)
    model = torch.nn.Sequential(shared, torch.nn.BatchNorm1d(2), torch.nn.LSTM(2, 2), shared)
    assert names(saved(model, **options)) == [f":{name}" for name in model.state_dict()]
    model.register_buffer("mask", torch.ones(1), persistent=False)
    shared.owner = [model]
    values = values_of(saved(model, **options))
    for name, tensor in model.state_dict().items():
        assert_same(values.pop(("model", name)), tensor)
    assert list(values) == [("attributes", "mask")]


def test_a_real_optimizer_is_found_whether_pickled_whole_or_as_its_state():
    import torch

    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    values = values_of(saved({"model": model.state_dict(), "optimizer": optimizer.state_dict()}))
    assert_same(values["optimizer", "state.1.exp_avg"], optimizer.state[model.bias]["exp_avg"])
    assert "optimizer:state.1.exp_avg" in names(saved({"model": model, "optimizer": optimizer}))


def test_metadata_is_small_plain_values_with_counters_under_one_name():
    import torch

    state = {"model": WEIGHTS, "iter": torch.tensor(7), "epoch": np.int64(2), "loss": np.float32(0.5), "note": "ok"}
    state |= {"norm": float("inf"), "long": "x" * 999, "huge": 2**99, "step": "final", "metrics": {"top1": 0.75}}
    expected = {"iter": 7, "step": 7, "epoch": 2, "loss": 0.5, "note": "ok", "metrics": {"top1": 0.75}}
    assert layout_of(saved(state)).metadata == expected | {"norm": float("inf")}
    assert layout_of(saved({"step": torch.tensor(7), "w": W})).metadata == {}
    whole = {"model": torch.nn.Linear(1, 1), "step": torch.tensor(7), "epoch": np.int64(2)}
    assert layout_of(saved(whole)).metadata == {"step": 7, "epoch": 2}


@pytest.mark.filterwarnings("ignore")
def test_lightning_gives_its_step_epoch_and_monitored_metric(tmp_path):
    import lightning
    import torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            self.log("score", 0.25)
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    keep = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "best", monitor="score")
    trainer = lightning.Trainer(max_epochs=1, callbacks=[keep], logger=False, accelerator="cpu")
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(3, 1)))
    data = (tmp_path / "best.ckpt").read_bytes()
    assert layout_of(data).metadata.items() >= {"step": 3, "epoch": 0, "metrics": {"score": 0.25}}.items()
    assert {"model:layer.weight", "optimizer:0.state.0.exp_avg"} <= set(names(data))


def test_cycles_end_and_shared_references_cannot_blow_up():
    loop = collections.OrderedDict(w=W)
    loop["self"] = loop
    empty, full, deep = [], [W], [W]
    for _ in range(100):
        empty, full = [empty, empty], [full, full]
    for _ in range(200):
        deep = [deep]
    assert names(saved({"model": loop, "other": empty})) == ["model:w"]
    assert layout_of(saved(full)).problem == "has more than 1,000,000 tensors"
    assert layout_of(saved(deep)).problem == "is nested more than 200 deep"
    assert "MiB of tensor names" in layout_of(saved({"x" * 1_000_000: [W] * 300})).problem


def test_objects_that_all_share_one_large_state_are_refused():
    arguments = b"(" + b"N" * 3000 + b"tq\x000"
    data = b"ca\nb\nq\x010" + arguments + b"(" + b"h\x01h\x00R" * 3000 + b"l."
    assert "share their state" in layout_of(zipped({**unzipped(saved(None)), "archive/data.pkl": data})).problem


@pytest.mark.parametrize("order", "CF")
def test_a_masked_array_is_its_data_and_its_mask(order):
    data = np.arange(600.0).reshape(20, 30).copy(order)
    values = values_of(saved({"model": {"w": np.ma.masked_array(data, data % 7 == 0)}}))
    assert {name: value.tolist() for (_, name), value in values.items()} == {
        "w.data": data.tolist(),
        "w.mask": (data % 7 == 0).tolist(),
    }
