"""The shell blocks of the reference pages. What they show is of large models, so it is not compared."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save

import ckptfs
from tests.docs.pages import block, blocks

LAYERS = ["transformer.wte.weight", "transformer.h.3.ln_1.weight", "transformer.h.4.mlp.c_fc.weight"]

# Adds one to the number in the checkpoint that it is given, or to 0, and saves that as the next step.
COUNTING_JOB = """
import pathlib, sys
import numpy
step = int(numpy.load(f"{sys.argv[2]}/model.npy")) + 1 if len(sys.argv) > 2 else 1
directory = pathlib.Path(sys.argv[1], f"checkpoint-{step}")
directory.mkdir(parents=True)
(directory / "config.json").write_text("{}")
numpy.save(directory / "model.npy", step)
"""


def weights(value):
    return {name: np.full(4, value, np.float32) for name in LAYERS}


@pytest.fixture
def gpt2(store):
    run = ckptfs.open(store, "gpt2")
    for step in range(100, 600, 100):
        run.save(step, model=weights(step), metadata={"loss": 1 / step})
    return run


@pytest.fixture
def files(store):
    import fsspec

    return fsspec.filesystem("ckptfs", store=store)


def test_the_readme_and_then_editing_its_model(shell):
    import torch

    torch.save({"model": {name: torch.ones(4) for name in LAYERS}, "optimizer": {}}, "state.pt")
    np.save("my-weights.npy", np.zeros(4, np.float32))
    shell.replacements["source .venv/bin/activate"] = ""
    shell.replacements["python train.py"] = "cp state.pt mnt/runs/gpt2/step-100.pt"
    shell.run(block("README.md", "ckptfs mount s3://"))
    assert np.load("transformer.wte.weight.npy").tolist() == [1] * 4
    assert sorted(load_file("model.safetensors")) == sorted(LAYERS)

    shell.run(block("docs/models.md", "mnt/runs/edited"))
    assert [torch.load("mnt/models/edited/1/model.pt")[name].sum() for name in LAYERS] == [0, 4, 4]


@pytest.mark.parametrize("page", ["failures", "frameworks", "inspecting", "models", "retention", "semantics"])
def test_the_commands_that_lead_a_page(page, shell, gpt2):
    if page in ("frameworks", "models"):
        shell("ckptfs mount s3://bucket/prefix mnt")
    shell.run(blocks(f"docs/{page}.md")[0])


def test_a_job_starts_a_run_and_then_resumes_it(shell, store):
    Path("train.py").write_text(COUNTING_JOB)
    for _ in range(2):
        shell.run(block("docs/deploy.md", "ckptfs latest mnt bert"))
    assert ckptfs.open(store, "bert").steps() == [1, 2]


def test_inspecting(shell, gpt2):
    consoles = [each for each in blocks("docs/inspecting.md") if each.language == "console"]
    exchanges = [exchange for each in consoles for exchange in shell.run(each)]
    assert len(exchanges) >= 4
    for printed, shown in exchanges:
        assert printed.split()[:3] == shown.split()[:3]


def test_retention(shell, gpt2):
    *_, (plan, _) = shell.run(block("docs/retention.md", "--dry-run"))
    assert "pinned" in plan and "Would remove 2 of 5 steps." in plan
    shell.run(block("docs/retention.md", "unpin"))
    shell("ckptfs prune s3://bucket/prefix gpt2 --keep-last 1")
    assert gpt2.steps() == [500]


def test_undo_and_export(shell, files, server, bucket):
    whole = save(weights(1))
    files.pipe("gpt2/last.pt", whole)
    files.pipe("gpt2/checkpoint-500/model.safetensors", save(weights(500)))
    files.pipe("gpt2/last.pt", whole[:-1])
    [(log, _)] = shell.run(block("docs/retention.md", "$ ckptfs log"))
    assert "cut short" in log

    lines = block("docs/retention.md", "killed while saving").text.splitlines()
    shell(next(line for line in lines if "killed while saving" in line))
    files.rm("gpt2", recursive=True)
    shell(next(line for line in lines if "after rm -r" in line))

    shell.run(block("docs/import-export.md", "runs/gpt2 ./gpt2"))
    assert Path("gpt2/last.pt").read_bytes() == whole
    np.testing.assert_equal(load_file("model.safetensors"), weights(500))
    assert server.client.get_object(bucket, "gpt2/model.safetensors").data == save(weights(500))


def test_importing_an_existing_bucket(shell, server, bucket):
    data = save(weights(7))
    server.client.put_object(bucket, "prefix/gpt2/step-7.safetensors", io.BytesIO(data), len(data))
    shell.run(block("docs/import-export.md", "ckptfs mount"))
    shell.run(block("docs/import-export.md", "ckptfs import"))
    assert not list(server.client.list_objects(bucket, "prefix/gpt2/"))
    assert Path("mnt/runs/gpt2/step-7.safetensors").read_bytes() == data


def test_changing_the_container(shell):
    import torch

    Path("checkpoint-500").mkdir()
    Path("checkpoint-500/model.safetensors").write_bytes(save(weights(500)))
    torch.save({"state_dict": {"module.w": torch.zeros(1)}, "ema": {"module.w": torch.ones(1)}}, "last.ckpt")
    shell.run(block("docs/convert.md", "--strip-prefix module."))
    assert sorted(torch.load("model.pt")) == sorted(LAYERS)
    assert load_file("ema.safetensors") == {"w": 1}


def test_syncing_a_directory(shell, store):
    Path("train.py").write_text(COUNTING_JOB)
    shell.replacements["--output-dir"] = ""
    shell.run(block("docs/sync.md", "train.py"))
    assert ckptfs.open(store, "gpt2").steps() == [1]


def test_trying_a_server(shell, files):
    shell.replacements["20M"] = "20K"
    shell.run(block("docs/setup.md", "trial"))
    assert files.cat("trial/data") == Path("trial/data").read_bytes()


def test_backing_up_a_directory(shell):
    ckptfs.open("checkpoints", "gpt2").save(1, model=weights(1))
    shell.run(block("docs/import-export.md", "backup"))
    shutil.rmtree("checkpoints")
    np.testing.assert_equal(ckptfs.open("backup", "gpt2").read("model"), weights(1))


def test_leaving_with_export(shell, files, server, bucket):
    files.pipe("gpt2/step-1.safetensors", data := save(weights(1)))
    shell.run(block("docs/import-export.md", "runs everything"))
    assert Path("everything/gpt2/step-1.safetensors").read_bytes() == data
    assert server.client.get_object(bucket, "all/gpt2/step-1.safetensors").data == data


def test_the_slurm_scripts_start_a_run_and_resume_each_other(shell, files):
    Path("train.py").write_text(COUNTING_JOB)
    for words in ("ckptfs sync", "--cache-dir", "ckptfs sync"):
        shell.run(block("docs/deploy.md", words))
    assert np.load(io.BytesIO(files.cat("bert/checkpoint-3/model.npy"))) == 3
