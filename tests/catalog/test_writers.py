"""Steps as the real frameworks write them."""

import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.catalog.memory_runs import Runs


def assert_layers(runs, step, weights):
    assert runs.ls(f"{step}/layers") == sorted(f"{name}.npy" for name in weights)
    assert all(np.array_equal(runs.array(f"{step}/layers/{name}.npy"), value) for name, value in weights.items())


@pytest.fixture
def gpt():
    import transformers

    config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1, tie_word_embeddings=False)
    return transformers.GPT2LMHeadModel(config)


def test_a_trainers_step_is_complete_with_its_state(gpt, tmp_path):
    import transformers

    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=4, save_steps=2, logging_steps=2, use_cpu=True, report_to=[], disable_tqdm=True
    )
    transformers.Trainer(gpt, arguments, train_dataset=[{"input_ids": [1, 2], "labels": [1, 2]}] * 8).train()
    runs = Runs()
    runs.add(tmp_path, "m")
    assert runs.groups("m/4") == ["layers", "optimizer", "rng_state"]
    assert_layers(runs, "m/4", gpt.state_dict())
    metadata = runs.index("m/4")["metadata"]
    assert (metadata["step"], metadata["epoch"], metadata["metrics"]["loss"] > 0) == (4, 4, True)
    assert runs.latest("m") == "m/checkpoint-4"
    state = (tmp_path / "checkpoint-4/trainer_state.json").read_bytes()
    killed = [("trainer_state.json", state[:-5]), ("trainer_state.json", None), ("training_args.bin", None)]
    for name, data in killed:
        runs.put(f"m/checkpoint-4/{name}", data)
        assert runs.latest("m") == "m/checkpoint-2"
        assert runs.index("m/4")["incomplete"][0].startswith("trainer_state.json is")
    runs.put("m/checkpoint-6/config.json", b"{}")
    assert not runs.index("m/6")["complete"]


def test_a_trainers_state_names_its_best_step(gpt, tmp_path):
    import transformers

    every_step = {"save_steps": 1, "eval_steps": 1, "eval_strategy": "steps"}
    worst = {"metric_for_best_model": "loss", "greater_is_better": True}  # so that it is the first
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=3, learning_rate=0.01, use_cpu=True, report_to=[], disable_tqdm=True, **every_step, **worst
    )
    data = [{"input_ids": [1, 2], "labels": [1, 2]}] * 8
    transformers.Trainer(gpt, arguments, train_dataset=data, eval_dataset=data).train()
    runs = Runs()
    runs.add(tmp_path, "m")
    step = runs.models.step(runs.tree, "m", 3)
    assert (step.named_best, step.is_marked, step.has_optimizer, step.mixed) == (("checkpoint-1",), True, True, "")


@pytest.mark.parametrize(("directory", "step"), [("hub", "hub/model"), ("hub/step-3", "hub/3")])
def test_shards_are_complete_with_every_shard_that_the_index_names(gpt, tmp_path, directory, step):
    gpt.save_pretrained(tmp_path, max_shard_size=2000)
    runs = Runs()
    runs.add(tmp_path, directory)
    assert (runs.steps(), runs.latest("hub")) == ([step], directory)
    assert_layers(runs, step, gpt.state_dict())
    shard = min(tmp_path.glob("*.safetensors")).name
    runs.put(f"{directory}/{shard}", None)
    assert runs.index(step)["incomplete"] == [f"{shard} is missing"]
    assert runs.node("hub/latest") is runs.node(f"{step}/model.safetensors") is None


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_is_complete_with_its_metadata(tmp_path):
    import torch
    import torch.distributed.checkpoint as dcp

    weights = torch.nn.Linear(2, 3).state_dict()
    for step in (1, 2):
        dcp.save({"model": weights}, checkpoint_id=tmp_path / f"step-{step}", no_dist=True)
    runs = Runs()
    runs.add(tmp_path, "m")
    assert_layers(runs, "m/2", weights)
    assert runs.latest("m") == "m/step-2"
    runs.put("m/step-2/.metadata", None)
    assert runs.latest("m") == "m/step-1"


def test_tensorflow_loads_from_the_prefix_that_latest_gives(tmp_path):
    import tensorflow as tf

    module = tf.Module()
    module.kernel = tf.Variable([1.0, 2.0])
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(model=module), tmp_path / "m", max_to_keep=2)
    for _ in range(3):
        manager.save()
    tf.saved_model.save(module, str(tmp_path / "serving/1"))
    runs = Runs()
    runs.add(tmp_path, "tf")
    assert runs.steps() == ["tf/m/2", "tf/m/3", "tf/serving/1"]
    assert (runs.latest("tf/m"), runs.latest("tf/serving")) == ("tf/m/ckpt-3", "tf/serving/1")
    assert_layers(runs, "tf/m/3", {"kernel": [1, 2]})
    assert_layers(runs, "tf/serving/1", {"kernel": [1, 2]})
    runs.put("tf/m/ckpt-3.index", None)
    assert runs.latest("tf/m") == "tf/m/ckpt-2"
    runs.put("tf/serving/1/saved_model.pb", None)
    assert runs.index("tf/serving/1")["incomplete"] == ["saved_model.pb is missing"]


@pytest.mark.parametrize(
    ("name", "options"),
    [("w.03-0.45.keras", None), ("cp-3.weights.h5", {}), ("cp-3.weights.json", {"max_shard_size": 1e-7})],
)
def test_keras_files_are_steps(tmp_path, name, options):
    import keras

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4), keras.layers.Dense(4)])
    model.save(tmp_path / name) if options is None else model.save_weights(tmp_path / name, **options)
    runs = Runs()
    runs.add(tmp_path, "k")
    assert (runs.steps(), runs.latest("k")) == (["k/3"], f"k/{name}")
    layers = [runs.array(f"k/3/layers/{layer}").tolist() for layer in runs.ls("k/3/layers")]
    assert sorted(layers, key=str) == sorted((weight.tolist() for weight in model.get_weights()), key=str)


@pytest.mark.filterwarnings("ignore")
def test_lightnings_last_link_and_metrics(tmp_path):
    import lightning
    import torch

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(2, 1)

        def training_step(self, batch, _):
            loss = self.net(batch).square().mean()
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    module = Module()
    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, monitor="loss", save_top_k=-1, save_last="link")
    trainer = lightning.Trainer(max_epochs=2, callbacks=[saver], logger=False, enable_progress_bar=False)
    trainer.fit(module, torch.utils.data.DataLoader(torch.ones(3, 2)))
    runs = Runs()
    runs.add(tmp_path, "lit")
    assert (runs.ls("lit"), runs.node("lit/last").target) == (["3", "6", "last", "latest"], "6")
    assert runs.latest("lit") == "lit/epoch=1-step=6.ckpt"
    assert_layers(runs, "lit/6", module.state_dict())
    metadata = runs.index("lit/6")["metadata"]
    assert (metadata["step"], metadata["epoch"], list(metadata["metrics"])) == (6, 1, ["loss"])
    assert runs.models.step(runs.tree, "lit", 6).named_best == (Path(saver.best_model_path).name,)


def test_mxnets_epochs_share_their_symbol(tmp_path):
    script = (
        "import mxnet as mx; net = mx.sym.FullyConnected(mx.sym.var('x'), num_hidden=1, name='fc')\n"
        "for epoch in 2, 3: mx.model.save_checkpoint('net', epoch, net, {'fc_bias': mx.nd.array([epoch])}, {})"
    )
    subprocess.run([Path(__file__).parents[2] / ".venv-mxnet/bin/python", "-c", script], cwd=tmp_path, check=True)
    runs = Runs()
    runs.add(tmp_path, "lenet")
    assert runs.latest("lenet") == "lenet/net-0003.params"
    for epoch in 2, 3:
        assert_layers(runs, f"lenet/{epoch}", {"arg:fc_bias": [epoch]})
        assert runs.ls(f"lenet/{epoch}/source") == [f"net-000{epoch}.params", "net-symbol.json"]


@pytest.mark.parametrize(("directory", "step"), [("m/dump", "m/dump"), ("m/step-4", "m/4"), ("m", "_/m")])
def test_a_sok_dump_is_one_step(directory, step):
    def table(kind, dtype, values):
        return b"emb".ljust(256) + struct.pack(">I32sI", kind, b" " * 32, dtype) + values.tobytes()

    keys, weights = table(0, 1, np.int64([7, 9])), table(1, 5, np.ones((2, 3), "float32"))
    runs = Runs({f"{directory}/emb-key": keys, f"{directory}/emb-weight": weights})
    assert runs.steps() == [step]
    assert sorted(tensor["shape"] for tensor in runs.index(step)["tensors"]) == [[2], [2, 3]]
    assert runs.groups(step) == ["layers"]
