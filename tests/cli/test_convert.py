import os
import tracemalloc

import numpy as np
import pytest
from click.testing import CliRunner

from ckptfs.cli.commands.convert import convert
from ckptfs.errors import CkptfsError, FormatError, NotFound, UsageError
from tests.catalog.memory_runs import saved
from tests.syncing import write


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def torch():
    import torch

    return torch


@pytest.fixture
def weights(torch):
    torch.manual_seed(0)
    weights = {"module.fc.weight": torch.randn(4, 3).T, "module.fc.bias": torch.randn(3), "count": torch.arange(2)}
    torch.save({"model": weights, "ema": {"fc.bias": torch.ones(3)}}, "a.pt")
    return weights


def run(line):
    return CliRunner().invoke(convert, line.split(), catch_exceptions=False)


def test_names_and_values_survive_every_container(torch, weights):
    names = ["a.pt", "b.safetensors", "c.npz", "d.h5", "e.params", "f.pth"]
    outputs = [run(f"{names[index - 1]} {name}").output for index, name in enumerate(names) if index]
    assert outputs[0].startswith("Wrote 3 tensors") and "not taken: ema" in outputs[0]
    torch.testing.assert_close(torch.load("f.pth"), weights, rtol=0, atol=0)
    assert sorted(os.listdir()) == names


def test_a_group_is_picked_and_a_prefix_stripped(weights):
    run("a.pt ema.npz --group ema")
    run("a.pt bare.npz --strip-prefix module.")
    assert np.load("ema.npz")["fc.bias"].tolist() == [1, 1, 1]
    assert list(np.load("bare.npz")) == ["fc.weight", "fc.bias", "count"]


def test_shards_open_by_their_directory_their_index_or_any_of_them(folder):
    from safetensors.numpy import save_file

    (folder / "hub").mkdir()
    shards = {name: f"model-0000{number}-of-00002.safetensors" for number, name in enumerate("ab", 1)}
    for name, shard in shards.items():
        save_file({name: np.ones(2)}, f"hub/{shard}")
    (folder / "hub/model.safetensors.index.json").write_text(str({"weight_map": shards}).replace("'", '"'))
    for source in "hub", "hub/model.safetensors.index.json", f"hub/{shards['b']}":
        run(f"{source} out.npz")
        assert list(np.load("out.npz")) == ["a", "b"]
    with pytest.raises(UsageError, match="is a file of the source"):
        run(f"hub hub/{shards['a']}")
    save_file({"earlier": np.ones(2)}, "hub/model.safetensors")
    run("hub/model.safetensors.index.json out.npz")
    assert list(np.load("out.npz")) == ["a", "b"]
    os.remove("hub/model.safetensors")
    os.remove(f"hub/{shards['b']}")
    with pytest.raises(FormatError, match=r"incomplete: .* is missing"):
        run("hub out.npz")


def test_a_tensorflow_checkpoint_opens_by_its_prefix_and_is_not_translated(weights):
    import tensorflow as tf

    prefix = tf.train.Checkpoint(scale=tf.Variable([1.0, 2.0])).save("ckpt")
    for source in prefix, f"{prefix}.index":
        run(f"{source} out.npz")
        assert np.load("out.npz")["scale"].tolist() == [1, 2]
    with pytest.raises(UsageError, match="save the weights with Keras"):
        run(f"{prefix} out.pt --like a.pt")


def test_a_step_opens_by_its_source_files_and_a_copy_by_its_layers(folder, weights):
    (folder / "runs/m").mkdir(parents=True)
    os.rename("a.pt", "runs/m/step-1.pt")
    step = folder / "models/m/1"
    for name in "source", "layers":
        (step / name).mkdir(parents=True)
    (step / "index.json").write_text("{}")
    (step / "source/step-1.pt").symlink_to("../../../../runs/m/step-1.pt")
    np.save(step / "layers/edited.npy", np.ones(2))
    run("models/m/1 out.npz")
    assert list(np.load("out.npz")) == list(weights)
    (folder / "models/m/latest").symlink_to("1")
    with pytest.raises(UsageError, match="such as models/m/latest"):
        run("models/m out.npz")
    step.rename("runs/m/2")
    run("runs/m/2 out.npz")
    assert list(np.load("out.npz")) == ["edited"]


def test_a_directory_of_steps_is_refused_unless_it_is_a_pretrained_model_too(folder):
    write(folder / "out", {f"checkpoint-{n}/model.safetensors": saved(".safetensors", w=n) for n in (9, 10)})
    with pytest.raises(UsageError, match=r"several steps: .* out/checkpoint-10"):
        run("out a.npz")
    write(folder / "out", {"model.safetensors": saved(".safetensors", w=11), "config.json": b"{}"})
    assert run("out a.npz").output.startswith("Wrote 1 tensor (")
    assert np.load("a.npz")["w"] == 11


@pytest.mark.parametrize(
    ("line", "error", "message"),
    [
        ("a.pt a.pt", UsageError, "is a file of the source"),
        ("a.pt link.pt", UsageError, "is a file of the source"),
        ("b.npz a.pt --like a.pt", UsageError, "or the template"),
        ("a.pt .", UsageError, "is a directory"),
        ("a.pt no/out.pt", UsageError, "no is not a directory"),
        ("a.pt out.txt", UsageError, r"end it in .*\.safetensors"),
        ("a.pt out.weights.h5", UsageError, "--like"),
        ("a.pt out.pt --group best", NotFound, "it has 'model', 'ema'"),
        ("a.pt out.pt --strip-prefix net.", UsageError, "no tensor's name starts with"),
        ("b.npz out.pt --strip-prefix m.", FormatError, "2 tensors are named 'x'"),
        ("a.pt out.pt --map notes.txt", UsageError, "needs --like"),
        ("a.pt out.pt --like a.pt --map gone.txt", CkptfsError, "gone.txt: No such file"),
        ("a.pt out.pt --like a.pt --map notes.txt", UsageError, "save it as UTF-8"),
        ("gone.pt out.pt", NotFound, "gone.pt is not a file"),
        ("notes.txt out.pt", FormatError, "holds no tensors"),
        ("cut.pt out.npz", FormatError, "cut short"),
    ],
)
def test_a_bad_request_changes_no_file(folder, weights, line, error, message):
    os.symlink("a.pt", "link.pt")
    np.savez("b.npz", **{"x": np.ones(1), "m.x": np.ones(1)})
    (folder / "notes.txt").write_text("drop x", "utf-16")
    (folder / "cut.pt").write_bytes((folder / "a.pt").read_bytes()[:-100])
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(error, match=message):
        run(line)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_failure_while_writing_keeps_the_old_dest(folder):
    np.savez("big.npz", **{"a.weight": np.full((2, 3), 1e9, "f4")})
    np.savez("half.npz", **{"b.weight": np.zeros((2, 3), "f2")})
    (folder / "out.pt").write_text("old")
    with pytest.raises(FormatError, match="too large"):
        run("big.npz out.pt --like half.npz")
    assert (sorted(os.listdir()), (folder / "out.pt").read_text()) == (["big.npz", "half.npz", "out.pt"], "old")


def test_a_source_that_is_saved_again_meanwhile_gives_no_dest(monkeypatch):
    np.savez("a.npz", x=np.ones(2))
    monkeypatch.setattr(os, "fsync", lambda _: np.savez("a.npz", x=np.ones(3)))
    with pytest.raises(CkptfsError, match="changed while"):
        run("a.npz out.pt")
    assert os.listdir() == ["a.npz"]


def test_the_printed_proposal_is_taken_back_as_notepad_saves_it(folder):
    np.savez("a.npz", **{"left.weight": np.ones((2, 2)), "right.weight": np.eye(2)})
    np.savez("t.npz", **{"up.weight": np.zeros((2, 2)), "down.weight": np.zeros((2, 2))})
    refused = CliRunner().invoke(convert, ["a.npz", "out.npz", "--like", "t.npz"])
    assert "left, right; save the printed mapping" in str(refused.exception)
    (folder / "map.txt").write_text(refused.stdout, "utf-8-sig", newline="\r\n")
    assert "right -> down" in run("a.npz out.npz --like t.npz --map map.txt").output
    assert np.array_equal(np.load("out.npz")["down.weight"], np.eye(2))


@pytest.mark.parametrize("options", ["", "--like t.npz"])
def test_memory_does_not_grow_with_the_model(options):
    for name, dtype in ("a.npz", "f4"), ("t.npz", "f2"):
        np.savez(name, **{f"{number}.weight": np.ones((512, 1024), dtype) for number in range(64)})
    tracemalloc.start()
    try:
        run(f"a.npz out.pt {options}")
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()
    assert os.path.getsize("out.pt") > 64 << 20
