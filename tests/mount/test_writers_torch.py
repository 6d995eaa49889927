"""The libraries built on torch save into one mount, and resume from another with an empty cache."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.mount.layers import assert_equal, assert_layers, layers


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(("machines", "ranks"), [(1, 2), (2, 8)])
def test_ranks_write_one_step_that_is_complete_only_at_the_end(mount, tmp_path, machines, ranks):
    import torch
    import torch.distributed.checkpoint as dcp

    mounts = [mount() for _ in range(machines)]
    directories = [mounts[rank % machines].runs / "dcp/step-3" for rank in range(ranks)]
    command = [sys.executable, Path(__file__).with_name("ranks.py"), tmp_path / "rendezvous"]
    command += [mounts[-1].models / "dcp/3/index.json", *directories]
    before = subprocess.check_output(command, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"}, timeout=120)
    assert json.loads(before[before.index(b"{") :])["incomplete"] == [".metadata is missing"]
    cold, live = mount(), dict.fromkeys(("rows", "columns"), torch.arange(176.0).reshape(16, 11))
    assert sorted(os.listdir(cold.latest("dcp"))) == [".metadata", *(f"__{rank}_0.distcp" for rank in range(ranks))]
    assert_layers(cold, "dcp/3", live)
    loaded = {"model": {name: torch.zeros(16, 11) for name in live}}
    dcp.load(loaded, checkpoint_id=cold.latest("dcp"), no_dist=True)
    assert_equal(loaded["model"], live)


@pytest.mark.filterwarnings("ignore")
def test_lightning_resumes_to_the_same_weights(mount):
    import lightning
    import torch

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(2, 1)

        def training_step(self, batch, _):
            self.log("loss", loss := self.net(batch).square().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.1)

    def fit(mounted, epochs, resume=None):
        module = Module()
        saver = lightning.pytorch.callbacks.ModelCheckpoint(mounted.runs / "lit", monitor="loss", save_top_k=-1)
        saver.save_last = "link"
        trainer = lightning.Trainer(max_epochs=epochs, callbacks=[saver], logger=False, enable_progress_bar=False)
        trainer.fit(module, torch.utils.data.DataLoader(torch.ones(3, 2)), ckpt_path=resume)
        return module.state_dict()

    first = mount()
    live = fit(first, 2)
    first.flush()
    cold = mount()
    assert_layers(cold, "lit/last", live)
    assert cold.latest("lit") == cold.runs / "lit/epoch=1-step=6.ckpt"
    metadata = cold.index("lit/6")["metadata"]
    assert (metadata["step"], metadata["epoch"], list(metadata["metrics"])) == (6, 1, ["loss"])
    assert_equal(fit(cold, 2, cold.runs / "lit/epoch=0-step=3.ckpt"), live)


def train(directory, resume=None, killed_at=None):
    import transformers

    class Trainer(transformers.Trainer):
        def _save_rng_state(self, output_dir):
            if self.state.global_step == killed_at:
                os.kill(os.getpid(), signal.SIGKILL)
            super()._save_rng_state(output_dir)

    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1, tie_word_embeddings=False)
    model = transformers.GPT2LMHeadModel(config)
    arguments = transformers.TrainingArguments(
        directory, max_steps=4, save_steps=2, logging_steps=2, use_cpu=True, report_to=[], disable_tqdm=True
    )
    Trainer(model, arguments, train_dataset=[{"input_ids": [1, 2], "labels": [1, 2]}] * 8).train(resume)
    return model.state_dict()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_trainer_killed_before_its_state_resumes_from_the_step_before(mount, tmp_path):
    expected, first = train(tmp_path / "undisturbed"), mount()
    job = multiprocessing.get_context("fork").Process(target=train, args=(first.runs / "hf", None, 4), daemon=True)
    job.start()
    job.join(120)
    assert job.exitcode == -signal.SIGKILL
    cold = mount()
    assert cold.index("hf/4")["incomplete"] == ["trainer_state.json is missing"]
    assert_equal(layers(cold, "hf/4"), expected)
    assert cold.latest("hf") == cold.runs / "hf/checkpoint-2"
    assert_equal(train(cold.runs / "hf", str(cold.latest("hf"))), expected)
    assert os.readlink(first.models / "hf/latest") == "4"
    assert_equal(layers(first, "hf/4"), expected)
    assert first.index("hf/4")["metadata"]["metrics"]["loss"] > 0
