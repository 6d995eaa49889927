import dataclasses
from contextlib import suppress

import ml_dtypes
import numpy as np
import pytest

from ckptfs.adapters import registry
from ckptfs.adapters.arrays import bind, nbytes
from ckptfs.adapters.containers import leveldb_table
from ckptfs.adapters.containers.protobuf_wire import varint
from ckptfs.adapters.sources import BytesSource
from ckptfs.adapters.tensorflow import bundle, dense_tables
from ckptfs.errors import FormatError
from tests.adapters.fuzzing import assert_survives_damage, damaged_copies
from tests.adapters.gathering import assert_same_arrays, files_under, gathered, member_of, members_of, values_of
from tests.adapters.reading import Recording

DATA = "ckpt.data-00000-of-00001"


@pytest.fixture(scope="module")
def tf():
    import tensorflow

    return tensorflow


@pytest.fixture(scope="module")
def model(tf):
    import keras

    layers = [keras.Input((3,)), keras.layers.Dense(4), keras.layers.BatchNormalization(), keras.layers.Dense(1)]
    model = keras.Sequential(layers)
    model.compile("adam", "mse", run_eagerly=True)
    model.train_on_batch(np.arange(12.0).reshape(4, 3), np.ones((4, 1)))
    return model


def by_path(variables):
    return {variable.path.replace("/", "."): np.asarray(variable.numpy()) for variable in variables}


def whole(directory):
    files = files_under(directory)
    (found,) = gathered(files)
    assert (found.format, found.problem, found.incomplete) == ("tensorflow", "", "")
    return found, lambda group="model": values_of(found, files, group)


def written(tf, directory, options=None, **objects):
    tf.train.Checkpoint(**objects).write(str(directory / "ckpt"), options)
    return whole(directory)[1]


def test_a_compiled_models_kernels_are_weights_although_their_keys_say_optimizer(tf, model, tmp_path):
    tf.train.Checkpoint(model=model, step=tf.Variable(3)).save(str(tmp_path / "ckpt"))
    found, values = whole(tmp_path)
    assert (found.path, found.files) == ("ckpt-1", ("ckpt-1.index", "ckpt-1.data-00000-of-00001"))
    assert_same_arrays(values(), by_path(model.weights))
    assert_same_arrays(values("optimizer"), by_path(model.optimizer.variables))
    assert values("state") == {"step": 3, "save_counter": 1}


def test_a_model_at_the_root_and_an_optimizer_alone_are_grouped_alike(tf, model, tmp_path):
    tf.train.Checkpoint(model).write(str(tmp_path / "root/ckpt"))
    assert_same_arrays(whole(tmp_path / "root")[1](), by_path(model.weights))
    values = written(tf, tmp_path / "alone", opt=model.optimizer)
    assert_same_arrays(values(), by_path(model.trainable_weights))
    assert_same_arrays(values("optimizer"), by_path(model.optimizer.variables))


def test_slots_are_the_optimizers_whatever_anything_is_called(tf, tmp_path):
    net = tf.Module()
    net.optimizer = [tf.Variable([1.0, 2.0]), tf.Variable([3.0])]
    trainer = tf.compat.v1.train.AdamOptimizer()
    trainer.minimize(lambda: net.optimizer[0] * net.optimizer[0], var_list=net.optimizer[:1])
    values = written(tf, tmp_path, net=net, trainer=trainer)
    assert_same_arrays(values(), {f"optimizer.{index}": value.numpy() for index, value in enumerate(net.optimizer)})
    slots = values("optimizer")
    assert len(slots) == 4
    for slot in "mv":
        np.testing.assert_array_equal(slots[f"net.optimizer.0.{slot}"], trainer.get_slot(net.optimizer[0], slot))


def test_names_that_would_clash_stay_apart(tf, tmp_path):
    variables = {"a.b": tf.Variable(1), "a/b": tf.Variable(2), "c": tf.Variable(3, name="x/w")}
    variables["d"] = tf.Variable(4, name="x/w")
    values = written(tf, tmp_path, net=variables)()
    assert sorted(map(int, values.values())) == [1, 2, 3, 4]
    assert (values["c"], values["d"]) == (3, 4)


def test_every_dtype(tf, tmp_path):
    names = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"
    dtypes = [*names.split(), ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fn]
    arrays = {np.dtype(dtype).name: np.arange(-2, 4).reshape(2, 3).astype(dtype) for dtype in dtypes}
    arrays |= {"scalar": np.array(1.5), "empty": np.zeros((0, 2)), "int4": np.array([-8, 7]).astype(ml_dtypes.int4)}
    tensors = [*map(tf.constant, arrays.values()), tf.constant([-3, 4], tf.qint8)]
    tf.raw_ops.SaveV2(
        prefix=str(tmp_path / "ckpt"),
        tensor_names=[*arrays, "q"],
        shape_and_slices=[""] * len(tensors),
        tensors=tensors,
    )
    assert_same_arrays(whole(tmp_path)[1](), arrays | {"q": np.array([-3, 4], "int8")})


def test_strings(tf, tmp_path):
    texts = {"matrix": [[b"", "é".encode()], [b"a\0b", b"x" * 20_000]], "one": b"only", "blank": [b""]}
    values = written(tf, tmp_path, **{name: tf.Variable(text) for name, text in texts.items()})()
    assert {name: value.tolist() for name, value in values.items()} == texts
    assert values["matrix"].dtype == "S20000"


def test_strings_that_one_width_would_blow_up_are_shown_as_lengths_and_bytes(tf, tmp_path):
    words = [b"w%d" % index for index in range(5000)] + [b"long" * 5000]
    values = written(tf, tmp_path, words=tf.Variable(words))()
    assert values["words.lengths"].tolist() == [len(word) for word in words]
    assert values["words.bytes"].tobytes().rstrip(b"\0") == b"".join(words)


def test_an_input_pipeline_is_state(tf, tmp_path):
    values = written(tf, tmp_path, data=iter(tf.data.Dataset.range(5)), net={"w": tf.Variable(1)})
    assert values() == {"w": 1}
    assert [value.dtype for value in values("state").values()] == ["uint8"]


def test_a_sharding_policy_leaves_tensors_whole(tf, tmp_path):
    arrays = {"big": np.arange(9000.0).reshape(3, 300, 10), "small": np.arange(3)}
    policy = tf.train.experimental.MaxShardSizePolicy(5000)
    options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
    values = written(tf, tmp_path, options, **{name: tf.Variable(value) for name, value in arrays.items()})
    assert_same_arrays(values(), arrays)
    files = files_under(tmp_path)
    assert len(files) > 10
    lost = sorted(files)[5]
    del files[lost]
    (found,) = gathered(files)
    assert found.incomplete == f"{lost} is missing"
    assert len(found.tensors) < 2


def test_a_v1_saver_with_partitions_slots_and_a_table(tf, tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        rows = v1.get_variable("net/rows", (20_000, 2), partitioner=v1.fixed_size_partitioner(3))
        columns = v1.get_variable("net/columns", (2, 200), partitioner=v1.fixed_size_partitioner(2, axis=1))
        adam = v1.train.AdamOptimizer()
        train = adam.minimize(tf.reduce_sum(columns), v1.train.get_or_create_global_step())
        table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0, name="ids")
        session.run(v1.global_variables_initializer())
        session.run([train, table.insert(np.array([4]), [0.5])])
        v1.train.Saver(sharded=True).save(session, str(tmp_path / "model.ckpt"), global_step=1)
        live = session.run({"net.rows": rows.as_tensor(), "net.columns": columns.as_tensor()})
        moment = np.hstack(session.run([adam.get_slot(part, "m") for part in columns]))
    found, values = whole(tmp_path)
    assert found.path == "model.ckpt-1"
    assert "model.ckpt-1.meta" in found.files
    assert_same_arrays(values(), live | {"ids.keys": np.array([4]), "ids.values": np.array([0.5], "float32")})
    assert sorted(values("optimizer")) == ["beta1_power", "beta2_power", "net.columns.Adam", "net.columns.Adam_1"]
    np.testing.assert_array_equal(values("optimizer")["net.columns.Adam"], moment)
    assert values("state") == {"global_step": 1}


def test_a_part_of_a_tensor_is_never_shown_as_the_whole(tf, tmp_path):
    tf.raw_ops.SaveV2(prefix=str(tmp_path / "c"), tensor_names=["w"], shape_and_slices=["4 0,2"], tensors=[[1, 2]])
    (found,) = gathered(files_under(tmp_path))
    assert (found.tensors, found.problem) == ((), "'w' is left out: its slices do not make up the whole")


@pytest.mark.parametrize("folder", ["", "serving/1/"])
def test_a_saved_model_is_its_directory(tf, tmp_path, folder):
    (tmp_path / "words.txt").write_text("a")
    module = tf.Module()
    module.w, module.words = tf.Variable([1.0]), tf.saved_model.Asset(str(tmp_path / "words.txt"))
    tf.saved_model.save(module, str(tmp_path / "out" / folder))
    found, values = whole(tmp_path / "out")
    files = files_under(tmp_path / "out")
    assert f"{folder}assets/words.txt" in files
    assert (found.path, sorted(found.files), values()) == (folder.rstrip("/"), sorted(files), {"w": 1})
    del files[f"{folder}saved_model.pb"]
    assert [found.incomplete for found in gathered(files)] == [f"{folder}saved_model.pb is missing"]


def test_an_exported_keras_model_keeps_its_variables_names(model, tmp_path):
    model.export(str(tmp_path), verbose=False)
    assert_same_arrays(whole(tmp_path)[1](), by_path(model.weights))


def table_of(values, name):
    return dict(zip(values[f"{name}.keys"].tolist(), values[f"{name}.values"].tolist(), strict=True))


def test_mutable_hash_tables(tf, tmp_path):
    contents = {"ids": {7: [1, 2], -1: [3, 4]}, "words": {b"a": [5, 6], b"long": [7, 8]}, "empty": {}}
    tables = {}
    for name, content in contents.items():
        dtype = tf.int64 if name == "ids" else tf.string
        tables[name] = tf.lookup.experimental.MutableHashTable(dtype, tf.float32, [0.0, 0.0])
        for key, value in content.items():
            tables[name].insert(tf.constant(key, dtype), tf.constant(value, tf.float32))
    values = written(tf, tmp_path, **tables)()
    assert {name: table_of(values, name) for name in contents} == contents


@pytest.mark.parametrize(
    ("keys", "sentinels"),
    [(list(range(3, 90_000, 3)), (-1, -2)), ([b"k%d" % index for index in range(9)], (b"", b"$")), ([], (0, 1))],
)
def test_a_dense_hash_table_is_its_entries_without_sentinels(tf, tmp_path, keys, sentinels):
    dtype = tf.string if sentinels[0] == b"" else tf.int64
    table = tf.lookup.experimental.DenseHashTable(dtype, tf.float32, [0.0] * 12, *sentinels, initial_num_buckets=8)
    rows = np.arange(len(keys) * 12, dtype="float32").reshape(-1, 12)
    table.insert(tf.constant(keys, dtype), rows)
    table.remove(tf.constant(keys[:2], dtype))
    entries = written(tf, tmp_path, net={"t": table})()
    assert len(entries["t.keys"]) == table.size()
    assert table_of(entries, "t") == dict(zip(keys[2:], rows[2:].tolist(), strict=True))


def test_a_dense_hash_table_too_large_to_scan_is_its_buckets(tf, tmp_path, monkeypatch):
    monkeypatch.setattr(dense_tables, "_MOST_KEY_BYTES", 8)
    table = tf.lookup.experimental.DenseHashTable(tf.int64, tf.int64, [0], -1, -2, initial_num_buckets=8)
    table.insert(np.array([3]), np.array([[4]]))
    live = dict(zip(("t.bucket_keys", "t.bucket_values"), map(np.array, table.export()), strict=True))
    assert_same_arrays(written(tf, tmp_path, net={"t": table})(), live)


def test_recommenders_addons_slots_keep_their_own_keys(tf, tmp_path):
    columns = {"emb/emb_mht_1of1": [1, 2], "emb/Adam/m/emb_Adam_m_mht_1of1": [2, 1]}
    names = [f"{table}-{column}" for table in columns for column in ("keys", "values")]
    tensors = [tensor for keys in columns.values() for tensor in (keys, np.ones((2, 3)))]
    tf.raw_ops.SaveV2(prefix=str(tmp_path / "ckpt-5"), tensor_names=names, shape_and_slices=[""] * 4, tensors=tensors)
    values = whole(tmp_path)[1]
    assert values()["emb.emb_mht_1of1.keys"].tolist() == [1, 2]
    assert values("optimizer")["emb.Adam.m.emb_Adam_m_mht_1of1.keys"].tolist() == [2, 1]

    table = "TFRADynamicEmbedding-5/emb_Adam_v_mht_1of1_rank0_size1"
    files = files_under(tmp_path) | {f"{table}-keys": b"12345678", "TFRADynamicEmbedding-50/other-keys": b""}
    assert [found.incomplete for found in gathered(files)] == [f"{table}-values is missing"]
    files[f"{table}-values"] = b"1234"
    (found,) = gathered(files)
    assert (found.files[2:], found.incomplete) == ((f"{table}-keys", f"{table}-values"), "")
    assert "shown as bytes" in found.problem
    assert values_of(found, files, "optimizer")["emb_Adam_v_mht_1of1_rank0_size1.values"].tobytes() == b"1234"


@pytest.fixture(scope="module")
def mixed(tf, tmp_path_factory):
    directory = tmp_path_factory.mktemp("mixed")
    weight, trainer = tf.Variable([1.0, 2.0]), tf.compat.v1.train.MomentumOptimizer(0.1, 0.9)
    trainer.minimize(lambda: weight * weight, var_list=[weight])
    table = tf.lookup.experimental.DenseHashTable(tf.string, tf.int64, 0, "", "$", initial_num_buckets=8)
    table.insert(["a", "bc"], np.array([1, 2]))
    written(tf, directory, weight=weight, trainer=trainer, table=table)
    names, slices = ["w", "w", "s"], ["2 70 -:0,65", "2 70 -:65,5", ""]
    tensors = [np.ones((2, 65), "int8"), np.ones((2, 5), "int8"), ["a", "bc"]]
    tf.raw_ops.SaveV2(prefix=str(directory / "sliced"), tensor_names=names, shape_and_slices=slices, tensors=tensors)
    return files_under(directory)


@pytest.mark.parametrize(
    ("name", "size", "reason"),
    [
        ("ckpt.index", None, "missing"),
        ("ckpt.index", 0, "cut short or damaged"),
        ("ckpt.index", -1, "cut short"),
        (DATA, None, "missing"),
        (DATA, -1, "cut short"),
    ],
)
def test_a_bundle_that_lacks_something_is_incomplete(mixed, name, size, reason):
    files = {key: mixed[key][:size] if key == name else mixed[key] for key in ("ckpt.index", DATA)}
    if size is None:
        del files[name]
    (found,) = gathered(files)
    assert (found.path, found.files, found.incomplete) == ("ckpt", tuple(files), f"{name} is {reason}")
    assert "model" not in {tensor.group for tensor in found.tensors}


def test_joining_reads_no_weights(tf, tmp_path):
    written(tf, tmp_path, w=tf.Variable(np.ones(1000)))
    files = files_under(tmp_path)
    data = Recording(files[DATA])
    members = members_of(files)
    members[DATA] = dataclasses.replace(members[DATA], open=lambda: data)
    (found,) = registry.gather(members)
    graph = tf.train.load_checkpoint(str(tmp_path / "ckpt")).get_tensor("_CHECKPOINTABLE_OBJECT_GRAPH")
    assert len(found.tensors) == 1
    assert all(-8 < offset - files[DATA].index(graph) <= 0 for offset, _ in data.reads)


def snappy(tf, data):
    """TensorFlow writes no compressed index today, but its data service has the same compressor."""
    from tensorflow.core.framework.dataset_pb2 import CompressedElement
    from tensorflow.core.framework.tensor_pb2 import TensorProto, VariantTensorDataProto

    variant = tf.raw_ops.CompressElement(components=[np.frombuffer(data, "uint8")])
    content = TensorProto.FromString(tf.io.serialize_tensor(variant).numpy()).tensor_content
    return CompressedElement.FromString(
        VariantTensorDataProto.FromString(content[varint(content, 0)[1] :]).metadata
    ).data


def test_snappy_blocks(tf):
    noise = np.random.default_rng(0).bytes(3000)
    data = noise + b"ab" * 500 + noise[:70] + b"".join(b"layer_%d/kernel" % index for index in range(300))
    compressed = snappy(tf, data)
    assert len(compressed) < len(data)
    assert leveldb_table.unsnappy(compressed) == data
    for copy in damaged_copies(compressed, seed=0, rounds=100):
        with suppress(FormatError):
            leveldb_table.unsnappy(copy)


def test_a_compressed_index_reads_as_a_plain_one(tf, mixed):
    from google.protobuf.internal.encoder import _VarintBytes as encoded

    plain = mixed["ckpt.index"]
    block = snappy(tf, plain[: varint(plain[-48:], 0)[0] - 5])
    handle = b"\0" + encoded(len(block))
    top = bytes([0, 1, len(handle), 0xFF]) + handle + bytes([0, 0, 0, 0, 1, 0, 0, 0])
    footer = (b"\0\0" + encoded(len(block) + 5) + encoded(len(top))).ljust(40, b"\0") + plain[-8:]
    compressed = block + b"\1" + bytes(4) + top + bytes(5) + footer
    assert registry.inspect(BytesSource(compressed)) == registry.inspect(BytesSource(plain))


@pytest.mark.parametrize("name", ["ckpt.index", DATA, "sliced.index", "sliced.data-00000-of-00001"])
def test_damage_gives_a_reason(mixed, name):
    if name.endswith(".index"):
        assert_survives_damage(mixed[name], seed=5, rounds=200)
    members = members_of(mixed)
    for copy in damaged_copies(mixed[name], seed=6, rounds=400):
        files = mixed | {name: copy}
        found = list(bundle.join(members | {name: member_of(copy)}))
        assert sorted(checkpoint.path for checkpoint in found) == ["ckpt", "sliced"]
        for tensor in (tensor for checkpoint in found for tensor in checkpoint.tensors):
            with suppress(FormatError):
                elements = bind(tensor, lambda name, files=files: BytesSource(files[name])).open()
                assert len(elements.read(0, elements.size)) == nbytes(tensor)
