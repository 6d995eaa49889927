import io
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.catalog.memory_runs import Runs, saved, torch_saved

MODEL_FILES = ["model.h5", "model.npz", "model.params", "model.pt", "model.safetensors"]


@pytest.fixture(scope="module")
def trained():
    import torch

    model = torch.nn.Sequential(torch.nn.Embedding(50, 8), torch.nn.Linear(8, 50))
    model[1].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.arange(4)).sum().backward()
    optimizer.step()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 3}


def test_a_step_lists_its_groups_and_files_without_reading_tensors(trained):
    runs = Runs({"gpt2/step-100.pt": torch_saved(trained)})
    assert runs.ls("gpt2") == ["100", "latest"]
    assert runs.layouts_read == 0
    assert runs.ls("gpt2/100") == ["index.json", "layers", *MODEL_FILES, "optimizer", "source"]
    assert runs.ls("gpt2/100/layers") == ["0.weight.npy", "1.bias.npy", "1.weight.npy"]
    index = runs.index("gpt2/100")
    assert (index["model"], index["step"], index["complete"], index["metadata"]["epoch"]) == ("gpt2", 100, True, 3)
    first = {"name": "0.weight", "group": "model", "file": "layers/0.weight.npy", "dtype": "float32", "shape": [50, 8]}
    assert index["tensors"][0] == first
    assert (runs.layouts_read, runs.bytes_read) == (1, 0)
    assert np.array_equal(runs.array("gpt2/100/layers/1.bias.npy"), trained["model"]["1.bias"])
    assert runs.bytes_read == 50 * 4


def test_model_files_load_with_their_own_loaders(trained):
    import h5py
    import safetensors.torch
    import torch

    runs = Runs({"m/1.pt": torch_saved(trained)})
    loaders = {
        "pt": lambda data: torch.load(io.BytesIO(data)),
        "safetensors": safetensors.torch.load,
        "npz": lambda data: np.load(io.BytesIO(data)),
        "h5": lambda data: h5py.File(io.BytesIO(data)),
    }
    for suffix, load in loaders.items():
        loaded = load(runs.read(f"m/1/model.{suffix}"))
        assert sorted(loaded) == sorted(trained["model"])
        assert all(np.array_equal(loaded[name], value) for name, value in trained["model"].items())
    assert np.array_equal(loaders["h5"](runs.read("m/1/layers/1.bias.h5"))["1.bias"], trained["model"]["1.bias"])


def test_bfloat16_is_listed_as_safetensors_and_opens_widened():
    import safetensors.torch
    import torch

    value = torch.randn(5).bfloat16()
    runs = Runs({"m/1.pt": torch_saved({"w": value, "__metadata__": value})})
    assert runs.ls("m/1/layers") == ["__metadata__.npy", "w.safetensors"]
    assert torch.equal(safetensors.torch.load(runs.read("m/1/layers/w.safetensors"))["w"], value)
    assert np.array_equal(runs.array("m/1/layers/w.npy"), value.float())
    assert "model.npz" not in runs.ls("m/1") and runs.node("m/1/model.npz") is None


def test_every_odd_name_has_a_file_that_the_index_gives():
    import safetensors.numpy

    names = ["", ".", "..", "a/b", "a%2Fb", "\0", "a\nb\x1b", "%", "é" * 200, "é" * 201, "w", "w.npy"]
    runs = Runs({"m/1.safetensors": safetensors.numpy.save({name: np.array(at) for at, name in enumerate(names)})})
    tensors = runs.index("m/1")["tensors"]
    assert {tensor["name"]: runs.array(f"m/1/{tensor['file']}") for tensor in tensors} == {
        name: at for at, name in enumerate(names)
    }
    assert runs.ls("m/1/layers") == sorted(tensor["file"].removeprefix("layers/") for tensor in tensors)
    assert not any(runs.node(f"m/1/layers/{name}") for name in ("w", "w.pt", "%77.npy", ".npy", "x%~0.npy", "%ff.npy"))


def test_file_names_that_are_not_utf8_give_valid_json():
    runs = Runs({"m\udcff/a\udcfe.pt": saved(), "m\udcff/b\udcfe.pt": b""})
    assert runs.index("m\udcff/a\udcfe")["model"] == "m\udcff"
    assert list(runs.index("m\udcff/b\udcfe")["problems"]) == ["b\udcfe.pt"]
    assert runs.array("m\udcff/a\udcfe/layers/w.npy") == 1


def test_versions_change_with_the_bytes_and_not_with_other_files():
    runs = Runs({"m/1/model.pt": saved(a=1, b=2)})

    def versions():
        return [runs.node(f"m/1/{name}").version for name in ("layers/a.npy", "layers/b.npy", "model.pt", "model.npz")]

    before = versions()
    runs.put("m/1/log.txt", b"text")
    runs.put("m/2/model.pt", saved())
    assert versions() == before
    runs.put("m/1/model.pt", saved(a=3, b=4))
    assert len({*before, *versions()}) == 8


def test_threads_share_one_reading_of_a_large_step():
    runs = Runs({"m/model.safetensors": saved(".safetensors", **{f"t{at}": at for at in range(2000)})})
    with ThreadPoolExecutor(8) as pool:
        values = list(pool.map(lambda at: int(runs.array(f"m/model/layers/t{at}.npy")), range(2000)))
    assert (values, runs.layouts_read) == (list(range(2000)), 1)


def test_nodes_do_not_keep_a_steps_tensors_in_memory():
    runs = Runs({"m/1.pt": saved(w=1), "m/2.pt": saved(w=2)})
    runs.models._reader.groupings._capacity = 0
    step = runs.node("m/1")
    nodes = {name: step.child(name) for name in step.names()}
    group = weakref.ref(runs.models.step(runs.tree, "m", 1).grouping.model)
    runs.ls("m/2")
    assert group() is None
    assert list(nodes["layers"].names()) == ["w.npy"]
    assert np.load(io.BytesIO(nodes["model.npz"].open().read(0, 1 << 20)))["w"] == 1
    assert b"layers/w.npy" in nodes["index.json"].open().read(0, 1 << 20)


def test_steps_of_one_form_are_measured_once_and_another_form_has_its_own_sizes(monkeypatch):
    runs = Runs(
        {"m/1.pt": saved(w=1.0), "m/2.pt": saved(w=2.0), "m/3.pt": saved(w=[3.0] * 99), "m/4.pt": saved(longer=4.0)}
    )
    for step in "134":
        assert np.load(io.BytesIO(runs.read(f"m/{step}/model.npz")))[
            runs.index(f"m/{step}")["tensors"][0]["name"]
        ].all()
    monkeypatch.setattr("ckptfs.catalog.model_folders._renderers", pytest.fail)
    assert runs.node("m/2/model.npz").size == runs.node("m/1/model.npz").size
    assert runs.index("m/2")["step"] == 2
