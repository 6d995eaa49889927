"""NaN and infinity, in weights and in metrics, through the commands."""

import io
import json
import math

import numpy as np

import ckptfs
from ckptfs.operations.view import view_of
from tests.cli.commands import User, run
from tests.external_buckets import ExternalBucket
from tests.storing import checkpoint, floats

SPOILED = checkpoint(sound=floats(0), w=np.append(floats(1), np.float32("nan")))
FOUND = {"model/w": {"nan"}}


def step_of(user, name):

    user.store.log.refresh()
    return view_of(user.store).step(name)


def test_import_examines_external_objects(server, bucket, connect, capsys):
    ExternalBucket(server, bucket).put({"m/step-1.safetensors": SPOILED})
    user = User(connect(), capsys)
    assert step_of(user, "m/1").not_finite == {}
    user.run("import", "runs/m")
    assert step_of(user, "m/1").not_finite == FOUND


def test_what_was_found_outlasts_restore_export_and_sync(user, tmp_path):
    user.save({"m/step-1.safetensors": SPOILED})
    user.remove("m")
    user.run("restore", "runs/m")
    user.run("export", "runs/m", tmp_path / "out")

    run(user.capsys, "sync", tmp_path / "out", user.store.backend.url, "--model=copy", "--once")
    assert step_of(user, "m/1").not_finite == step_of(user, "copy/1").not_finite == FOUND


def test_metrics_that_are_not_finite_are_shown_and_not_ranked(user):
    import torch

    saved = ckptfs.open(user.store.backend.url, "m")
    for step, loss in enumerate([-math.inf, 0.5, math.nan, 0.7], 1):
        saved.save(step, model={"w": floats(step, 10)}, metadata={"loss": loss})
        torch.save({"model": {"w": torch.ones(2)}, "loss": torch.tensor(loss)}, file := io.BytesIO())
        state = {"global_step": step, "log_history": [{"step": step, "loss": loss}]}
        user.save(
            {
                f"torch/step-{step}.pt": file.getvalue(),
                f"trainer/checkpoint-{step}/model.safetensors": checkpoint(w=floats(step, 10)),
                f"trainer/checkpoint-{step}/trainer_state.json": json.dumps(state).encode(),
            }
        )
    for model in ("m", "torch", "trainer"):
        assert "loss=nan" in user.run("ls", model) and "loss=-inf" in user.run("ls", model)
        assert "loss=nan" in user.run("show", f"{model}/3")
        shown = user.json("show", f"{model}/3")["metadata"]
        assert shown.get("metrics", shown)["loss"] is None
        given = ckptfs.open(user.store.backend.url, model).metadata(3)
        assert math.isnan(given.get("metrics", given)["loss"])
        user.run("prune", model, "--keep-best=1", "--metric=loss", "--mode=min")
        assert [each["step"] for each in user.json("ls", model)] == ["2", "4"]
