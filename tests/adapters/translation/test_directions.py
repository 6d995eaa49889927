"""Each framework loads what was translated for it with its own call, and computes what the source did."""

import functools
import itertools
import subprocess
from pathlib import Path

import numpy as np
import pytest

from ckptfs.adapters.translation.map_file import parse
from ckptfs.operations.copying.conversion import convert
from tests.adapters.translation.architectures import (
    SHAPES,
    inputs,
    keras_model,
    keras_outputs,
    torch_model,
    trained,
)

HERE = Path(__file__).parent
KERAS = (".weights.h5", ".keras")
DIRECTIONS = list(itertools.permutations((".pt", ".params", *KERAS), 2))
CASES = [(name, *direction) for name in SHAPES for direction in DIRECTIONS]
# Only the user knows whether a dense layer's outputs become an image. The other networks need no mapping.
AUTOENCODER = {".pt": ("2", "4"), ".params": ("1", "2"), **dict.fromkeys(KERAS, ("code", "grow"))}

pytestmark = pytest.mark.xdist_group("translation")
built = functools.cache(keras_model)


def run_mxnet(folder, action):
    subprocess.run(
        [HERE.parents[2] / ".venv-mxnet/bin/python", HERE / "mxnet_runner.py", action], cwd=folder, check=True
    )


def torch_outputs(name, model):
    import torch

    return model(torch.from_numpy(inputs(name))).detach().numpy()


def save_torch(folder, name):
    import torch

    model = torch_model(name)
    torch.save(model.state_dict(), folder / f"{name}-fresh.pt")
    for seed, (key, tensor) in enumerate(model.state_dict().items()):
        tensor.copy_(torch.from_numpy(np.asarray(trained(key, tensor.shape, seed))))
    torch.save({"model": model.state_dict(), "epoch": 3}, folder / f"{name}.pt")
    np.save(folder / f"{name}.pt.npy", torch_outputs(name, model))


def save_keras(folder, name):
    model = built(name)
    model.save_weights(folder / f"{name}-fresh.weights.h5")
    model.save(folder / f"{name}-fresh.keras")
    model.set_weights([trained(each.name, each.shape, 1000 + seed) for seed, each in enumerate(model.weights)])
    model.save_weights(folder / f"{name}.weights.h5")
    model.save(folder / f"{name}.keras")
    for suffix in KERAS:
        np.save(folder / f"{name}{suffix}.npy", keras_outputs(name, model))


def translated(folder, name, source, target):
    rules = ""
    if name == "autoencoder" and (source in KERAS) != (target in KERAS):
        (code, grow), (new_code, new_grow) = AUTOENCODER[source], AUTOENCODER[target]
        rules = f"{code} -> {new_code} flatten=4\n{grow} -> {new_grow} unflatten=4"
    dest = folder / f"{name}-from{source.replace('.', '-')}{target}"
    convert(folder / f"{name}{source}", dest, like=folder / f"{name}-fresh{target}", rules=parse(rules))
    return dest


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("directions")
    run_mxnet(folder, "save")
    for name in SHAPES:
        save_torch(folder, name)
        save_keras(folder, name)
    return folder


def assert_same_outputs(outputs, folder, name, source):
    expected = np.load(folder / f"{name}{source}.npy")
    assert expected.std() > 0.01
    np.testing.assert_allclose(outputs, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("name", "source"), [case[:2] for case in CASES if case[2] == ".pt"])
def test_torch_gives_the_sources_outputs(folder, name, source):
    import torch

    model = torch_model(name)
    model.load_state_dict(torch.load(translated(folder, name, source, ".pt")))
    assert_same_outputs(torch_outputs(name, model), folder, name, source)


@pytest.mark.parametrize(("name", "source", "target"), [case for case in CASES if case[2] in KERAS])
def test_keras_gives_the_sources_outputs(folder, name, source, target):
    import keras

    dest = translated(folder, name, source, target)
    if (source, target) == (".pt", ".keras"):
        model = keras.models.load_model(dest)
    else:
        model = built(name)
        model.set_weights([np.zeros(each.shape) for each in model.weights])
        model.load_weights(dest)
    assert_same_outputs(keras_outputs(name, model), folder, name, source)


def test_mxnet_gives_the_sources_outputs(folder):
    dests = {
        (name, source): translated(folder, name, source, target)
        for name, source, target in CASES
        if target == ".params"
    }
    run_mxnet(folder, "load")
    for (name, source), dest in dests.items():
        assert_same_outputs(np.load(f"{dest}.npy"), folder, name, source)
