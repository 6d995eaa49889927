"""Files that the real libraries wrote, with NaN and infinity in known places."""

import json
import struct

import ml_dtypes
import numpy as np
import pytest

import ckptfs
from ckptfs.adapters.sources import BytesSource, FileSource
from ckptfs.store.data.codec import MAX_CHUNK
from ckptfs.store.data.peaks import peaks_of
from ckptfs.writing.float_bits import FLOAT_BITS
from ckptfs.writing.saver import NewFile
from tests.api.inspecting import step_of
from tests.storing import checkpoint, floats

NAN, INF, BOTH = {"nan"}, {"inf"}, {"nan", "inf"}
EXPECTED = {"a": NAN, "c": INF, "d": BOTH, "tiny": NAN}


def weights(dtype="float32", count=20_000):
    arrays = {name: floats(seed, count).astype(dtype) for seed, name in enumerate("abcde")}
    arrays["a"][-1], arrays["c"][0], arrays["d"][[1, -2]] = np.nan, -np.inf, (np.inf, -np.nan)
    arrays["tiny"] = np.array([1, np.nan], dtype)
    return {**arrays, "ids": np.full(count, -1, "int32"), "words": np.full(count, 0x7F80, "int16")}


def kinds_of(values):
    return {kind for kind, test in (("nan", np.isnan), ("inf", np.isinf)) if test(values).any()}


def by_name(found):
    return {name.partition("/")[2]: kinds for name, kinds in found.items()}


@pytest.fixture
def run(tmp_path):
    return ckptfs.open(tmp_path / "store", "m")


@pytest.fixture
def stored(run, tmp_path):
    """Stores what `write(directory)` leaves, and returns the weights of step 1 that are not finite."""

    def stored(write):
        (directory := tmp_path / "local").mkdir()
        write(directory)
        paths = [path for path in directory.rglob("*") if path.is_file()]
        run.connection.saver.save({("m", *it.relative_to(directory).parts): NewFile(FileSource(it)) for it in paths})
        return step_of(run, 1).not_finite

    return stored


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("name", [name for name in FLOAT_BITS if "complex" not in name])
def test_bits_are_judged_as_numpy_judges_them(name):
    dtype, bits, rng = np.dtype(getattr(ml_dtypes, name, name)), FLOAT_BITS[name], np.random.default_rng(0)
    sign = 1 << 8 * bits.width - 1
    edges = [0, 1, sign - 1, sign - 2, *(bits.infinity + step for step in (-1, 0, 1) if bits.infinity)]
    pool = np.array(range(256) if bits.width == 1 else [*edges, *(sign + it for it in edges)], f"u{bits.width}")
    for numbers in (*pool[:, None], *rng.choice(pool, (500, 3))):
        expected = kinds_of(numbers.view(dtype).astype("float64"))
        assert bits.kinds_in(numbers.tobytes()) == expected
        assert bits.kinds_by(peaks_of(numbers.tobytes(), bits.width)) in (None, expected)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "bfloat16", "float8_e5m2"])
def test_safetensors_of_each_dtype(stored, dtype):
    found = stored(lambda at: (at / "step-1.safetensors").write_bytes(checkpoint(**weights(dtype))))
    assert found == {f"model/{name}": kinds for name, kinds in EXPECTED.items()}


@pytest.mark.parametrize("dtype", ["<f4", ">f4", "complex64"])
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(stored, save, dtype):
    assert by_name(stored(lambda at: save(at / "step-1.npz", **weights(dtype)))) == EXPECTED


def test_a_folder_of_npy(stored):
    def write(at):
        (at / "step-1").mkdir()
        for name, values in weights().items():
            np.save(at / "step-1" / name, values.reshape(2, -1).T)

    assert by_name(stored(write)) == EXPECTED


@pytest.mark.parametrize(
    "options", [{}, {"chunks": True, "maxshape": (None,)}, {"compression": "gzip", "shuffle": True}]
)
def test_hdf5(stored, options):
    import h5py

    def write(at):
        with h5py.File(at / "step-1.h5", "w") as file:
            for name, values in weights(count=20_001).items():
                file.create_dataset(name, data=values, **options)

    assert by_name(stored(write)) == EXPECTED


def test_mxnet(stored):
    from ckptfs.adapters import registry
    from ckptfs.adapters.arrays import from_numpy

    file = registry.renderers()[".params"]([from_numpy(*it) for it in weights().items() if it[0] != "words"])
    assert by_name(stored(lambda at: (at / "net-0001.params").write_bytes(file.read(0, file.size)))) == EXPECTED


def test_shards(stored):
    def write(at):
        (at := at / "step-1").mkdir()
        places = {name: f"model-0000{1 + number % 2}-of-00002.safetensors" for number, name in enumerate(weights())}
        for file in set(places.values()):
            (at / file).write_bytes(checkpoint(**{key: it for key, it in weights().items() if places[key] == file}))
        (at / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))

    assert by_name(stored(write)) == EXPECTED


@pytest.mark.parametrize("is_zip", [True, False])
def test_only_weights_count_in_a_training_state(stored, is_zip):
    import torch

    model, bad = {name: torch.tensor(it) for name, it in weights().items()}, lambda: torch.full((300,), torch.nan)
    state = {
        "model": model | {"loss.weight": bad()},
        "ema": {"w": bad()},
        "optimizer": {"state": {0: {"exp_avg": bad()}}, "param_groups": []},
        "lr_scheduler": {"rates": bad()},
        "scaler": {"scale": bad()},
        "train_losses": bad(),
        "best": torch.tensor(torch.inf),
    }
    found = stored(lambda at: torch.save(state, at / "step-1.pt", _use_new_zipfile_serialization=is_zip))
    expected = {f"model/{name}": kinds for name, kinds in EXPECTED.items()}
    assert found == expected | {"model/loss.weight": NAN, "ema/w": NAN}


@pytest.mark.parametrize("seed", range(8))
def test_views_of_one_storage_answer_for_their_own_numbers(stored, seed):
    import torch

    rng, flat = np.random.default_rng(seed), torch.zeros(6, MAX_CHUNK // 16)
    for value in (torch.nan, torch.inf, -torch.inf):
        flat[rng.integers(6), rng.choice([0, 1, 2, -1])] = value
    rows = {f"row{at}": flat[at] for at in range(6)} | {"wide": torch.tensor([torch.nan]).expand(3, 10**6)}
    views = {f"column{at}": flat[:, at] for at in (0, 1, 2, -1)} if seed % 2 else rows
    expected = {name: kinds for name, view in views.items() if (kinds := kinds_of(view.numpy()))}
    assert by_name(stored(lambda at: torch.save(views, at / "step-1.pt"))) == expected


@pytest.mark.filterwarnings("ignore")
def test_a_distributed_checkpoint(stored):
    import torch
    import torch.distributed.checkpoint as dcp

    state = {"model": {name: torch.tensor(it) for name, it in weights().items()}}
    state["optimizer"] = {"state": {"a": {"exp_avg": torch.full((300,), torch.nan)}}}
    assert by_name(stored(lambda at: dcp.save(state, checkpoint_id=at / "step-1", no_dist=True))) == EXPECTED


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["step-1.keras", "step-1.h5"])
def test_keras(stored, name):
    import keras

    model = keras.Sequential([keras.Input((40,)), keras.layers.Dense(40, name="d")])
    model.layers[0].bias.assign(np.full(40, np.nan))
    assert stored(lambda at: model.save(at / name)) == {"model/d.bias": NAN}


def tensorflow_checkpoint(prefix):
    import tensorflow as tf

    model = tf.train.Checkpoint(_odd=tf.Variable([True] * 3), **{key: tf.Variable(it) for key, it in weights().items()})
    tf.train.Checkpoint(model=model).write(str(prefix))


def test_a_tensorflow_bundle(stored):
    assert by_name(stored(lambda at: tensorflow_checkpoint(at / "ckpt-1"))) == EXPECTED


def test_names_stay_the_same_where_they_would_spell_out_a_file(run):
    file = NewFile(BytesSource(checkpoint(**weights())))
    names = ["ckpt-{}.safetensors", "ckpt-{}.ema.safetensors", "ckpt-{}.bin"]
    run.connection.saver.save({("m", name.format(step)): file for name in names for step in (1, 2)})
    assert step_of(run, 1).not_finite == step_of(run, 2).not_finite != {}


def test_a_model_that_is_nan_throughout_takes_one_range(run):
    run.save(1, model={f"w{at}": np.full(200, np.nan, "float32") for at in range(500)})
    step = step_of(run, 1)
    assert (len(step.not_finite), len(step.files["model.safetensors"].content.not_finite)) == (500, 1)


def test_a_sound_step_is_read_once_and_known_without_a_read(run, tmp_path):
    class Counted(BytesSource):
        count = 0

        def read(self, offset, length):
            self.count += length
            return super().read(offset, length)

    mask = np.triu(np.full((512, 512), -np.inf, "float32"))
    for step, arrays in enumerate([{}, {"mask": mask}], 1):
        source = Counted(checkpoint(w=floats(0, 3 << 19), **arrays))
        run.connection.saver.save({("m", f"step-{step}.safetensors"): NewFile(source)})
        assert source.count < 1.03 * source.size
    cold = ckptfs.open(tmp_path / "store", "m", cache_dir=tmp_path / "cold")
    assert (step_of(cold, 1).not_finite, cold.connection.saver.store.fetched_bytes) == ({}, 0)
    assert step_of(cold, 2).not_finite == {"model/mask": INF}


def test_a_table_is_sound_again_when_its_rows_are(run):
    keys, rows = np.arange(20_000), floats(0, 160_000).reshape(-1, 8)
    spoiled = rows.copy()
    spoiled[7] = np.nan
    for step, values in enumerate([spoiled, rows], 1):
        run.save(step, users=ckptfs.Table((keys, values), m=(keys, spoiled)))
    assert (step_of(run, 1).not_finite, step_of(run, 2).not_finite) == ({"model/rows": NAN}, {})
    assert np.array_equal(run.rows("users", keys), rows)


def test_fsspec_and_a_checkpointer(run, tmp_path):
    from ckptfs.api.fsspec.filesystem import CkptfsFileSystem

    files = CkptfsFileSystem(store=str(tmp_path / "store"))
    files.pipe_file("m/unnamed", checkpoint(**weights()))
    files.copy("m/unnamed", "m/step-1.safetensors")
    with ckptfs.Checkpointer(ckptfs.open(tmp_path / "store", "n"), every_steps=1, model=weights()) as checkpoints:
        checkpoints.save(1)
    assert by_name(step_of(run, 1).not_finite) == by_name(step_of(run, 1, "n").not_finite) == EXPECTED


@pytest.mark.parametrize("flags", [(), ("--write-back",)])
def test_a_mount(mount, tmp_path, run, flags):
    mounted = mount(*flags, store=tmp_path / "store", endpoint=None)
    (model := mounted.runs / "m").mkdir()
    data = checkpoint(**weights(count=3 << 19))
    with open(model / "writing.tmp", "wb") as file:  # in parts, so that the early upload sends them
        file.writelines(data[at : at + (1 << 20)] for at in range(0, len(data), 1 << 20))
    (model / "writing.tmp").rename(model / "step-1.safetensors")
    (model / "step-2.safetensors").hardlink_to(model / "step-1.safetensors")
    tensorflow_checkpoint(model / "step-3" / "ckpt")
    mounted.flush()
    assert [by_name(step_of(run, step).not_finite) for step in (1, 2, 3)] == [EXPECTED] * 3

    header = 8 + struct.unpack_from("<Q", data)[0]
    places = json.loads(data[8:header])
    with open(model / "step-1.safetensors", "r+b") as file:
        for name, value in (("a", 0), ("b", np.inf)):
            file.seek(header + places[name]["data_offsets"][1] - 4)
            file.write(struct.pack("<f", value))
    mounted.flush()
    assert by_name(step_of(run, 1).not_finite) == {"b": INF, "c": INF, "d": BOTH, "tiny": NAN}


@pytest.mark.parametrize("flags", [(), ("--write-back",)])
def test_the_mount_that_saved_a_diverged_step_does_not_call_it_latest(mount, tmp_path, flags):
    mounted = mount(*flags, store=tmp_path / "store", endpoint=None)
    (model := mounted.runs / "m").mkdir()
    for step, value in enumerate([1, np.nan], 1):
        (model / f"step-{step}.safetensors").write_bytes(checkpoint(w=np.full(1000, value, "float32")))
        assert (mounted.models / "m" / str(step)).exists()
    mounted.flush()
    assert (mounted.models / "m" / "latest").resolve().name == "1"
