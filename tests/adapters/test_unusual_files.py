"""Files of early releases, other systems and rare options."""

import io
import random
import tarfile
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

from tests.adapters.reading import assert_same, layout_of, unzipped, values_of, zipped
from tests.adapters.unusual_files import as_torch_04, as_torch_tar, hdf5_at_each_stage, scripted_with_an_empty_buffer
from tests.catalog.memory_runs import Runs


def assert_holds(data, group, tensors):
    found = values_of(data)
    assert found.keys() == {(group, name) for name in tensors}
    for name, tensor in tensors.items():
        assert_same(found[group, name], tensor)


def test_a_parameter_of_torch_04_has_the_name_of_its_key():
    import torch

    module = torch.nn.ModuleDict({"fc": torch.nn.Linear(2, 3)})
    parameters = dict(module.named_parameters())
    assert_holds(as_torch_04(parameters), "", parameters)
    assert_holds(as_torch_04({"model": parameters, "epoch": 1}), "model", parameters)
    assert_holds(as_torch_04(module), "", parameters)
    assert_holds(as_torch_04(module.fc.weight), "", {"": module.fc.weight})


def test_a_variable_before_torch_04_shows_its_data_and_not_its_gradient():
    import torch

    class Variable:
        def __reduce__(self):
            return torch.nn.Parameter, (), (torch.ones(2), torch.zeros(2), None, True, False)

    assert_holds(as_torch_04({"fc.weight": Variable()}), "", {"fc.weight": torch.ones(2)})


def test_torchscript_that_starts_with_an_empty_tensor_has_layers_even_when_zipped_again():
    data, state = scripted_with_an_empty_buffer()
    assert zipfile.ZipFile(io.BytesIO(data)).infolist()[0].file_size == 0
    assert_holds(data, "", state)
    assert layout_of(data[:-30]).truncated
    members = unzipped(data)
    assert_holds(zipped(members, zipfile.ZIP_DEFLATED), "", state)
    assert_holds(zipped({"archive/": b"", **dict(sorted(members.items()))}), "", state)
    assert not layout_of(zipped({"dataset/": b"", "dataset/data.pkl": b"N."})).format


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_torchs_first_format_gives_what_torch_loads(format, tmp_path):
    import torch

    weight = torch.arange(12.0).reshape(3, 4)
    data = as_torch_tar({"state_dict": {"w": weight, "view": weight.T[1:], "b": torch.ones(3)}, "epoch": 9}, format)
    (tmp_path / "old.pth").write_bytes(data)
    assert_holds(data, "model", torch.load(tmp_path / "old.pth", weights_only=False)["state_dict"])
    assert layout_of(data).metadata["epoch"] == 9
    with tarfile.open(tmp_path / "old.pth") as archive:
        last = archive.getmember("storages")
    end = last.offset_data + last.size
    assert all(layout_of(data[:size]).truncated for size in range(1600, end, 97))
    rng = random.Random(0)
    for _ in range(300):
        damaged = bytearray(data)
        damaged[rng.randrange(end)] = rng.randrange(256)
        assert "cannot be parsed" not in layout_of(bytes(damaged)).problem


@pytest.mark.parametrize("sharded", [False, True])
def test_a_checkpoint_of_tensorflows_first_saver_is_a_whole_step_that_says_why_it_has_no_layers(tmp_path, sharded):
    import tensorflow.compat.v1 as tf

    with tf.Graph().as_default(), tf.Session() as session:
        session.run(tf.Variable(np.ones((300, 300), "f4"), name="w").initializer)
        saver = tf.train.Saver(write_version=1, sharded=sharded)
        for number in (100, 200):
            saver.save(session, str(tmp_path / "model.ckpt"), global_step=number)
    runs = Runs()
    runs.add(tmp_path, "m")
    step = runs.models.step(runs.tree, "m")
    assert (runs.steps(), step.name, step.incomplete) == (["m/100", "m/200"], "200", [])
    assert len(step.files) == 2  # with the graph
    assert all("TensorFlow's V1 format" in problem for problem in step.problems.values()) and step.problems
    assert step.loader_path == ("m", "model.ckpt-200-?????-of-00001" if sharded else "model.ckpt-200")
    if sharded:
        runs.put("m/model.ckpt-300-00000-of-00002", (tmp_path / "model.ckpt-200-00000-of-00001").read_bytes())
        assert runs.models.step(runs.tree, "m", 300).incomplete == [
            "model.ckpt-300-00001-of-00002 is missing or cut short"
        ]


def test_keras_2_on_windows_gives_the_same_layers_as_on_linux():
    """Keras 2.15 wrote both files from one model. For the first, its `tf.io.gfile.join` was `ntpath.join`."""
    with tarfile.open(Path(__file__).with_name("keras") / "keras-2.15.tar.xz") as archive:
        windows, linux = (archive.extractfile(name).read() for name in ("windows.keras", "linux.keras"))
    assert "layers\\dense" in h5py.File(io.BytesIO(unzipped(windows)["model.weights.h5"]))
    found = values_of(windows)
    np.testing.assert_equal(found, values_of(linux))
    assert {("model", "dense.kernel"), ("model", "block.inner.bias"), ("model", "lstm.recurrent_kernel")} <= {*found}
    assert {group for group, _ in found} == {"model", "optimizer", "metrics"}
    assert layout_of(windows).detail["layers"] == layout_of(linux).detail["layers"]
    weights = [unzipped(data)["model.weights.h5"] for data in (windows, linux)]
    np.testing.assert_equal(*map(values_of, weights))


def test_other_hdf5_files_keep_their_backslashes():
    with h5py.File(data := io.BytesIO(), "w") as file:
        file["a\\b/c"] = [1]
    assert list(values_of(data.getvalue())) == [("", "a\\b/c")]


def test_hdf5_that_is_marked_open_is_judged_by_what_it_holds(tmp_path):
    stages = hdf5_at_each_stage(tmp_path)
    stages["marked"] = stages["closed"][:20] + b"\1" + stages["closed"][21:]
    assert list(h5py.File(io.BytesIO(stages["marked"]))) == ["more", "w"]
    found = {name: (layout_of(data).truncated, len(layout_of(data).tensors)) for name, data in stages.items()}
    assert found == {
        **dict.fromkeys(("created", "written"), (True, 0)),
        "flushed": (False, 1),
        "continued": (True, 1),
        **dict.fromkeys(("closed", "marked"), (False, 2)),
    }
    newer = hdf5_at_each_stage(tmp_path, "latest")
    assert [name for name, data in newer.items() if not layout_of(data).truncated] == ["closed"]
