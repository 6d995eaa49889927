"""h5py, NumPy, MXNet, cp and convert write into one mount, and another with an empty cache reads."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np

from tests.mount.layers import assert_equal, assert_layers
from tests.mounting import ckptfs
from tests.servers import REPOSITORY

GRID = np.arange(12, dtype="float32").reshape(3, 4)


def test_h5py_adds_to_a_file_with_locking_on(mount):
    import h5py

    first = mount()
    (first.runs / "m").mkdir()
    path, live = first.runs / "m/step-1.h5", {"plain": GRID, "packed": np.arange(300_000)}
    with h5py.File(path, "w", locking=True) as file:
        file["plain"] = GRID
    with h5py.File(path, "r+", locking=True) as file:
        file.create_dataset("packed", data=live["packed"], compression="gzip", shuffle=True)
    cold = mount()
    with h5py.File(cold.latest("m"), locking=True) as file:
        assert_equal(file, live)
    assert_layers(cold, "m/1", live)


def test_h5py_reopening_a_file_for_writing_and_changing_nothing_makes_no_version(mount, connect):
    import h5py

    first, log, versions = mount(), connect().log, set()
    for mode in ("w", "r+"):
        with h5py.File(first.runs / "m.h5", mode) as file:
            file.require_dataset("a", GRID.shape, GRID.dtype, data=GRID)
        first.flush()
        versions.add(log.refresh().root.children["m.h5"].content.id)
    assert len(versions) == 1


def test_numpys_writers(mount):
    first = mount()
    (first.runs / "m").mkdir()
    np.save(first.runs / "m/step-1.npy", GRID.T)
    np.savez(first.runs / "m/step-2.npz", a=GRID, b=GRID.T)
    np.savez_compressed(first.runs / "m/step-3.npz", a=GRID, b=GRID.T)
    mapped = np.lib.format.open_memmap(first.runs / "m/step-4.npy", "w+", "float32", (4, 3))
    raw = np.memmap(first.runs / "m/raw.dat", "float32", "w+", shape=(4, 3))
    for each in (mapped, raw):
        each[:] = GRID.T
        each.flush()
    cold = mount()
    for step in (1, 4):
        assert_equal({"": np.load(cold.runs / f"m/step-{step}.npy", mmap_mode="r")}, {"": GRID.T})
        assert_layers(cold, f"m/{step}", {f"step-{step}": GRID.T})
    for step in (2, 3):
        with np.load(cold.runs / f"m/step-{step}.npz") as file:
            assert_equal(file, {"a": GRID, "b": GRID.T})
        assert_layers(cold, f"m/{step}", {"a": GRID, "b": GRID.T})
    np.testing.assert_array_equal(np.memmap(cold.runs / "m/raw.dat", "float32", "r", shape=(4, 3)), GRID.T)


def test_mxnet_loads_and_resumes(mount):
    def job(action, mounted):
        script = Path(__file__).with_name("mxnet_job.py")
        printed = subprocess.check_output([REPOSITORY / ".venv-mxnet/bin/python", script, action, mounted.path])
        return {key: {k: np.float32(v) for k, v in arrays.items()} for key, arrays in json.loads(printed).items()}

    first, cold = job("save", mount()), mount()
    second, arguments = job("load", cold), {f"fc_{name[2:]}": value for name, value in first["saved"].items()}
    assert_equal(second["next"], first["next"])
    assert_equal(second["rendered"], first["saved"])
    assert_equal(second["arguments"], arguments)
    assert_layers(cold, "gluon/1", first["saved"])
    assert_layers(cold, "symbol/1", {f"arg:{name}": value for name, value in arguments.items()})
    assert sorted(os.listdir(cold.models / "symbol/1/source")) == ["net-0001.params", "net-symbol.json"]


def test_a_copied_and_edited_step_loads_in_every_format_and_converts(mount, tmp_path):
    import h5py
    import safetensors.numpy
    import torch

    first, net = mount(), torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3))
    for directory in ("base", "edited/1", "whole", "converted"):
        (first.runs / directory).mkdir(parents=True)
    torch.save({"model": net.state_dict(), "ema": {"w": torch.ones(2)}}, first.runs / "base/step-1.pt")
    subprocess.run(["cp", "-r", first.models / "base/1/layers", first.runs / "edited/1"], check=True)
    subprocess.run(["cp", "-r", first.models / "base/1", first.runs / "whole/1"], check=True)
    for model in ("edited", "whole"):
        np.save(first.runs / model / "1/layers/0.weight.npy", GRID)
    live, cold = {**net.state_dict(), "0.weight": GRID}, mount()
    loaders = {
        "pt": lambda path: torch.load(path, mmap=True),
        "safetensors": safetensors.numpy.load_file,
        "npz": np.load,
        "h5": h5py.File,
    }
    for step in ("edited/1", "whole/1"):
        assert_equal({path.stem: np.load(path) for path in (cold.models / step / "layers").iterdir()}, live)
        for suffix, load in loaders.items():
            assert_equal(load(cold.models / step / f"model.{suffix}"), live)
    for name, value in live.items():
        for suffix in ("h5", "safetensors"):
            assert_equal(loaders[suffix](cold.models / f"edited/1/layers/{name}.{suffix}"), {name: value})

    ckptfs("convert", cold.models / "edited/latest", cold.runs / "converted/step-2.safetensors")
    ckptfs("convert", cold.models / "base/1", tmp_path / "ema.npz", "--group", "ema")
    assert os.listdir(first.runs / "converted") == ["step-2.safetensors"]
    assert_layers(first, "converted/2", live)
    assert_equal(np.load(tmp_path / "ema.npz"), {"w": np.ones(2, "float32")})
    refused = ckptfs("convert", cold.models / "base/1", cold.models / "base/x.pt", check=False)
    assert refused.stderr.endswith("x.pt: Read-only file system\n")
