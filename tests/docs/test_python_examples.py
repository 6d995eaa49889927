import os
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import ckptfs
from ckptfs import adapters
from ckptfs.adapters import registry
from tests.adapters.fuzzing import assert_survives_damage
from tests.docs.pages import PAGES, block, blocks

EXAMPLES = {
    "open": ("docs/python.md", "run.steps()"),
    "mxnet": ("docs/python.md", "run.save_mxnet("),
    "fsspec": ("docs/python.md", "ckptfs://"),
    "loop": ("docs/python.md", "checkpoints.next_step"),
    "keras": ("docs/python.md", "KerasCallback"),
    "export": ("docs/python.md", "run.export("),
    "back": ("docs/python.md", "resume_from=100"),
    "table": ("docs/python.md", "ckptfs.Table("),
    "adapter": ("docs/development.md", "ADAPTER"),
}


@pytest.fixture
def run(store):
    return ckptfs.open(store, "gpt2")


@pytest.fixture
def example(store, run):
    def example(name, **names):
        found = block(*EXAMPLES[name])
        return replace(found, text=found.text.replace("s3://bucket/prefix", store)).execute(
            ckptfs=ckptfs, run=run, **names
        )

    return example


@pytest.fixture
def training():
    import torch

    model = torch.nn.ModuleDict({"net1": torch.nn.Sequential(torch.nn.Linear(2, 3))})
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0.1)}


def test_no_python_block_is_left_out():
    written = {each for page in PAGES for each in blocks(page) if each.language == "python"}
    assert written
    assert written - set(blocks("docs/tutorial.md")) == {block(*place) for place in EXAMPLES.values()}


def test_saving_and_loading(example, run, training):
    example("open", **training)
    assert run.steps(epoch=3) == [100]
    np.testing.assert_array_equal(run.tensor("net1.0.weight"), training["model"].net1[0].weight.detach())


def test_making_a_checkpointer_that_goes_back_moves_nothing_yet(example, run, training):
    for step in (100, 200):
        run.save(step, **training)
    example("back", **training)
    assert run.steps() == [100, 200]


def test_mxnet_epochs(example):
    symbol = '{"nodes": [], "arg_nodes": [], "heads": []}'
    weights = {"fc_weight": np.eye(2, dtype=np.float32)}
    loaded = example("mxnet", symbol=symbol, arg_params=weights, aux_params={})
    assert loaded["symbol"] == symbol and loaded["arg_params"] is not weights
    np.testing.assert_equal(loaded["arg_params"], weights)


def test_lightning_saves_to_a_url(example, run, monkeypatch):
    import lightning
    import torch
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(2))

        def training_step(self, batch):
            self.trainer.should_stop = True
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

    monkeypatch.setenv("CKPTFS_STORE", "")  # so that the example's is undone
    trainer = example("fsspec", os=os, lightning=lightning, ModelCheckpoint=ModelCheckpoint)["trainer"]
    trainer.fit(Model(), torch.utils.data.DataLoader([0]))
    assert run.tensor("weight").tolist() == [0, 0]


def test_a_checkpointer_saves_the_last_step_and_resumes_after_it(example, run, training):
    example("loop", train=lambda: 0.5, **training)
    assert (run.steps(), run.metadata()) == ([9_999], {"loss": 0.5})
    assert "step" not in example("loop", **training)


def test_the_keras_callback(example, run):
    import keras
    import tensorflow as tf

    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    example("keras", model=model, data=tf.data.Dataset.from_tensors((tf.ones([4, 2]), tf.ones([4, 1]))))
    assert run.steps() == [10]


def test_a_snapshot_for_serving(example, shell):
    import torch

    model, batch = torch.nn.Linear(2, 3), torch.ones(1, 2)
    example("export", model=model, batch=batch)
    shell("ckptfs export s3://bucket/prefix runs/gpt2/serving/100/model.pt2 .")
    assert torch.equal(torch.export.load("model.pt2").module()(batch), model(batch))


def test_an_embedding_table(example, run):
    keys, rows = np.array([17, 4_000_000_042, 10]), np.arange(6, dtype=np.float32).reshape(3, 2)
    whole = dict.fromkeys(("embeddings", "first_moments", "second_moments"), (keys, rows))
    example("table", **whole, **dict.fromkeys(("part", "part_m", "part_v"), (keys[:0], rows[:0])))
    assert run.rows("users", [4_000_000_042], slot="m").tolist() == [[2, 3]]


@pytest.fixture
def new_adapter(tmp_path, monkeypatch):
    module = block(*EXAMPLES["adapter"])
    (tmp_path / module.file).write_text(module.text)
    monkeypatch.setattr(adapters, "__path__", [*adapters.__path__, str(tmp_path)])
    registry.all_adapters.cache_clear()
    yield
    registry.all_adapters.cache_clear()
    sys.modules.pop(f"{adapters.__name__}.{Path(module.file).stem}", None)


def test_one_module_adds_a_format(new_adapter, store, run):
    import fsspec

    data = b"VEC1\3\0\0\0" + np.array([1, 2, 3], "<f4").tobytes()
    files = fsspec.filesystem("ckptfs", store=store)
    files.pipe("gpt2/step-1.vec", data)
    files.pipe("gpt2/step-2.vec", data[:-1])
    assert run.steps() == [1]
    assert run.tensor("vector").tolist() == [1, 2, 3]
    assert_survives_damage(data, seed=0, rounds=50)
