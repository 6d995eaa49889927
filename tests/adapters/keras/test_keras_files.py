import io
import shutil
import zipfile

import numpy as np
import pytest

from ckptfs.adapters import registry
from ckptfs.adapters.arrays import bind, to_numpy
from ckptfs.adapters.layout import MODEL, OPTIMIZER, Member
from ckptfs.adapters.sources import BytesSource, FileSource
from tests.adapters.fuzzing import assert_survives_damage
from tests.adapters.reading import layout_of, unzipped, zipped

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def randomized(model):
    rng = np.random.default_rng(0)
    for variable in [*model.weights, *getattr(getattr(model, "optimizer", None), "variables", ())]:
        variable.assign(np.asarray(rng.uniform(1, 100, variable.shape)).astype(variable.dtype))
    return model


def named(**layers):
    return {f"{name}.{variable.name}": variable for name, layer in layers.items() for variable in layer.weights}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A compiled model saved in each format, and its live variables by the names that they should get."""
    import keras
    from keras import layers

    plain = {
        "emb": layers.Embedding(9, 4, name="emb"),
        "conv": layers.Conv1D(4, 1, use_bias=False, name="conv"),
        "up": layers.Conv1DTranspose(4, 1, name="up"),
        "depth": layers.DepthwiseConv1D(1, name="depth"),
        "sep": layers.SeparableConv1D(4, 1, name="sep"),
        "ln": layers.LayerNormalization(name="ln"),
        "frozen": layers.BatchNormalization(trainable=False, name="frozen"),
        "act": layers.PReLU(name="act"),
        "lstm": layers.LSTM(4, return_sequences=True, name="lstm"),
        "z": layers.Dense(4, name="z"),
        "a": layers.Dense(4, dtype="bfloat16", name="a"),
    }
    bi = layers.Bidirectional(layers.GRU(2, return_sequences=True, name="gru"), name="bi")
    attention = layers.MultiHeadAttention(2, 2, name="att")
    block = keras.Sequential([layers.Flatten(name="flat"), layers.BatchNormalization(name="bn")], name="block")
    x = inputs = keras.Input((3,), dtype="int32", name="tokens")
    for layer in (*plain.values(), bi):
        x = layer(x)
    model = keras.Model(inputs, block(attention(x, x)))
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    parts = {"bi.forward_gru": bi.forward_layer, "bi.backward_gru": bi.backward_layer}
    parts |= {f"att.{part.name}": part for part in (attention.query_dense, attention.key_dense, attention.value_dense)}
    parts |= {"att.attention_output": attention.output_dense, "block.bn": block.layers[1]}
    folder = tmp_path_factory.mktemp("keras")
    randomized(model).save(folder / "m.keras")
    model.save(folder / "m.h5")
    model.save_weights(folder / "m.weights.h5")
    (folder / "sharded").mkdir()
    model.save_weights(folder / "sharded/m.weights.json", max_shard_size=600 / 2**30)
    return folder, model, named(**plain, **parts)


def member(path):
    layout = registry.inspect(FileSource(path))
    return Member(layout.format, path.stat().st_size, lambda: layout, lambda: FileSource(path))


def gather(folder, pattern="**/*"):
    return registry.gather({str(path.relative_to(folder)): member(path) for path in folder.glob(pattern)})


def arrays(folder, pattern, group=MODEL):
    (checkpoint,) = gather(folder, pattern)
    assert (checkpoint.format, checkpoint.problem, checkpoint.incomplete) == ("keras", "", "")
    tensors = [tensor for tensor in checkpoint.tensors if tensor.group == group]
    assert len({tensor.name for tensor in tensors}) == len(tensors)
    return {tensor.name: to_numpy(bind(tensor, lambda name: FileSource(folder / name))) for tensor in tensors}


def assert_same(found, variables):
    assert sorted(found) == sorted(variables)
    for name, variable in variables.items():
        np.testing.assert_array_equal(found[name], np.asarray(variable.numpy()), err_msg=name, strict=True)


@pytest.mark.parametrize("pattern", ["m.weights.h5", "m.keras", "m.h5", "sharded/*"])
def test_each_tensor_is_its_live_variable(saved, pattern):
    folder, model, variables = saved
    assert len(variables) == len(model.weights)
    assert_same(arrays(folder, pattern), variables)
    state = arrays(folder, pattern, OPTIMIZER)
    assert next(iter(state)) == f"{model.optimizer.name}.iteration"
    assert_same(dict(enumerate(state.values())), dict(enumerate(model.optimizer.variables)))


@pytest.mark.parametrize("name", ["m.weights.h5", "m.keras", "m.h5"])
def test_the_detail_lists_layers_in_order_and_parts_are_file_offsets(saved, name):
    folder, model, variables = saved
    data = (folder / name).read_bytes()
    layout = registry.inspect(BytesSource(data))
    layers = {layer["name"]: layer for layer in layout.detail["layers"]}
    assert [tensor for layer in layers.values() for tensor in layer["tensors"]] == list(variables)
    assert layout.detail["ordered"] and list(layout.detail["datasets"]) == list(variables)
    assert all(layers[layer.name]["class"] == type(layer).__name__ for layer in model.layers[:-1])
    assert layers["block.flat"]["class"] == "Flatten"
    assert name == "m.weights.h5" or layers["conv"]["config"]["use_bias"] is False
    spans = {(span.offset, span.length) for span in layout.spans}
    for tensor in layout.tensors[: len(variables)]:
        (part,) = tensor.parts
        assert data[part.offset : part.offset + part.length] == variables[tensor.name].numpy().tobytes()
        assert (part.offset, part.length) in spans


def test_a_legacy_weights_file_is_read_also_with_the_names_that_keras_2_gives(saved, tmp_path):
    import h5py
    from keras.src.legacy.saving.legacy_h5_format import save_weights_to_hdf5_group

    _, model, variables = saved
    with h5py.File(tmp_path / "w.h5", "w") as file:
        save_weights_to_hdf5_group(file, model)
    assert_same(arrays(tmp_path, "w.h5"), variables)
    with h5py.File(tmp_path / "w.h5", "r+") as file:
        layers = file.attrs.pop("layer_names").astype("S")
        file.attrs.update(layer_names0=layers[:3], layer_names1=layers[3:])
        for group in file.values():
            old = list(group.attrs["weight_names"])
            new = [name.removeprefix("block/").replace("z/", "z_1/").replace("_cell", "_cell_4") + ":0" for name in old]
            for names in zip(old, new, strict=True):
                group.move(*names)
            group.attrs["weight_names"] = np.array(new, "S")
    assert_same(arrays(tmp_path, "w.h5"), variables)


def test_a_file_without_names_goes_by_class_and_position(saved, tmp_path):
    import h5py

    folder, _, variables = saved
    with h5py.File(shutil.copy(folder / "m.weights.h5", tmp_path), "r+") as file:
        file.visititems(lambda _, item: item.attrs.pop("name", None) and None)
    found = arrays(tmp_path, "*")
    expected = {"layers.dense_1.bias": variables["a.bias"], "layers.lstm.kernel": variables["lstm.kernel"]}
    assert len(found) == len(variables)
    assert_same({name: found[name] for name in expected}, expected)


def test_a_name_that_the_file_does_not_settle_stays_a_number(tmp_path):
    import keras
    from keras import layers

    shift, scale = (
        layers.BatchNormalization(scale=False, name="shift"),
        layers.LayerNormalization(center=False, name="ln"),
    )
    inner, quantized = layers.Dense(2, name="inner"), layers.Dense(2, use_bias=False, name="q")
    model = keras.Sequential([keras.Input((2, 2)), shift, scale, layers.TimeDistributed(inner, name="td"), quantized])
    quantized.quantize("int8")
    randomized(model).save(tmp_path / "m.keras")
    model.save_weights(tmp_path / "m.weights.h5")
    expected = named(shift=shift, ln=scale, **{"td.inner": inner}) | {"q.kernel": quantized.kernel}
    expected["q.1"] = quantized.kernel_scale
    assert_same(arrays(tmp_path, "m.keras"), expected)
    numbers = {
        "shift.beta": "shift.0",
        "ln.gamma": "ln.0",
        "td.inner.kernel": "td.inner.0",
        "td.inner.bias": "td.inner.1",
    }
    assert_same(arrays(tmp_path, "m.weights.h5"), {numbers.get(name, name): each for name, each in expected.items()})


def test_a_subclassed_model_keeps_every_variable_under_a_name_of_its_own(tmp_path):
    import keras

    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.head, self.embedding = keras.layers.Dense(2), keras.layers.Dense(2, use_bias=False, name="embedding")
            self.blocks = [keras.layers.Dense(2, name="twin"), keras.layers.Dense(2, use_bias=False, name="twin")]
            self.gain = self.add_weight(shape=(2,))
            self.critic_opt = keras.optimizers.SGD()

        def call(self, x):
            return self.head(self.blocks[1](self.blocks[0](self.embedding(x))))

    model = Net()
    model(np.ones((1, 2)))
    randomized(model).save_weights(tmp_path / "m.weights.h5")
    expected = named(**{model.head.name: model.head}) | {"0": model.gain, "embedding.0": model.embedding.kernel}
    expected |= {"blocks/dense/vars/0": model.blocks[0].kernel, "blocks/dense_1/vars/0": model.blocks[1].kernel}
    assert_same(arrays(tmp_path, "*"), expected | {"twin.bias": model.blocks[0].bias})
    assert len(arrays(tmp_path, "*", OPTIMIZER)) == len(model.critic_opt.variables)
    assert not member(tmp_path / "m.weights.h5").layout().detail["ordered"]


@pytest.mark.parametrize(
    ("name", "keep", "reason"),
    [
        ("m_00002.weights.h5", None, "m_00002.weights.h5 is missing"),
        ("m_00002.weights.h5", 900, "m_00002.weights.h5 is cut short"),
        ("m.weights.json", None, "m.weights.json is missing"),
        ("m.weights.json", 50, "m.weights.json is damaged"),
    ],
)
def test_shards_are_one_incomplete_checkpoint_while_a_file_is_lacking(saved, tmp_path, name, keep, reason):
    folder = shutil.copytree(saved[0] / "sharded", tmp_path / "sharded")
    data = (folder / name).read_bytes()
    (folder / name).write_bytes(data[:keep]) if keep else (folder / name).unlink()
    (checkpoint,) = gather(folder)
    assert (checkpoint.path, checkpoint.incomplete, checkpoint.tensors) == ("m.weights.json", reason, ())


def test_a_sharded_save_is_incomplete_each_time_that_keras_adds_a_variable(saved, tmp_path, monkeypatch):
    from keras.src.saving.saving_lib import ShardedH5IOStore

    seen, add = [], ShardedH5IOStore.__setitem__

    def add_and_look(store, key, value):
        add(store, key, value)
        if len(seen) < 20:
            seen.append(all(checkpoint.incomplete for checkpoint in gather(tmp_path)))

    monkeypatch.setattr(ShardedH5IOStore, "__setitem__", add_and_look)
    saved[1].save_weights(tmp_path / "m.weights.json", max_shard_size=600 / 2**30)
    assert seen == [True] * 20 and not gather(tmp_path)[0].incomplete


def test_whole_files_numbered_like_shards_stay_apart(saved, tmp_path):
    names = ["m_00000.weights.h5", "m_00001.weights.h5"]
    for name in names:
        shutil.copy(saved[0] / "m.weights.h5", tmp_path / name)
    assert [(checkpoint.path, checkpoint.incomplete) for checkpoint in gather(tmp_path)] == [(n, "") for n in names]


def test_an_archive_is_truncated_until_it_ends(saved):
    data = (saved[0] / "m.keras").read_bytes()
    assert all(registry.inspect(BytesSource(data[:size])).truncated for size in (100, len(data) // 2, len(data) - 1))


def test_an_archive_that_was_zipped_again_is_read(saved, tmp_path):
    folder, _, variables = saved
    with zipfile.ZipFile(folder / "m.keras") as old, zipfile.ZipFile(tmp_path / "m.keras", "w") as new:
        for name in sorted(old.namelist()):
            new.writestr(name, old.read(name), zipfile.ZIP_DEFLATED)
    assert_same(arrays(tmp_path, "*"), variables)


def test_an_archive_whose_json_is_damaged_says_so_and_shows_its_weights(saved):
    whole = (saved[0] / "m.keras").read_bytes()
    layout = layout_of(zipped(unzipped(whole) | {"config.json": b"{,", "metadata.json": b'{"keras_version"'}))
    assert layout.problem.startswith("its config.json cannot be read")
    assert len(layout.tensors) == len(layout_of(whole).tensors) > 0
    layout = layout_of(zipped(unzipped(whole) | {"metadata.json": b'{"keras_version"'}))
    assert layout.problem == "its metadata.json cannot be read" and layout.tensors


def test_another_zip_with_metadata_is_not_claimed():
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr("metadata.json", "{}")
    assert registry.inspect(BytesSource(data.getvalue())).format == ""


@pytest.mark.parametrize("name", ["m.weights.h5", "m.keras", "m.h5"])
def test_damaged_files_give_a_reason(tmp_path, name):
    import keras

    model = keras.Sequential([keras.Input((2, 2)), keras.layers.GRU(2), keras.layers.BatchNormalization()])
    (model.save_weights if "weights" in name else model.save)(tmp_path / name)
    assert_survives_damage((tmp_path / name).read_bytes(), seed=5, rounds=100)
