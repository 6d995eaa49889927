"""Keras and TensorFlow save into one mount, and load from another with an empty cache."""

import os

import numpy as np
import pytest

from tests.mount.layers import assert_equal, assert_layers, layers

X, Y = np.linspace(-1, 1, 32, dtype="float32").reshape(8, 4), np.ones((8, 1), "float32")
SHARD_GB = 150 / 2**30


def network():
    import keras

    stack = [
        keras.layers.Dense(6, name="a"),
        keras.layers.BatchNormalization(name="n"),
        keras.layers.Dense(1, name="b"),
    ]
    model = keras.Sequential([keras.Input((4,)), *stack], name="net")
    model.compile("adam", keras.losses.MeanSquaredError(), run_eagerly=True)
    model.optimizer.build(model.trainable_variables)
    return model


def weights(model, prefix=""):
    return {f"{prefix}{layer.name}.{each.name}": each.numpy() for layer in model.layers for each in layer.weights}


def next_step(model):
    model.train_on_batch(X, Y)
    return weights(model)


@pytest.mark.filterwarnings("ignore")
def test_each_keras_format_loads_and_resumes(mount):
    import keras

    first, model = mount(), network()
    live = next_step(model)
    for name in ("weights", "sharded", "archive", "legacy"):
        (first.runs / name).mkdir()
    model.save_weights(first.runs / "weights/cp-1.weights.h5")
    model.save_weights(first.runs / "sharded/cp-1.weights.json", max_shard_size=SHARD_GB)
    model.save(first.runs / "archive/cp-1.keras")
    model.save(first.runs / "legacy/cp-1.h5")
    moments = [variable.numpy().tolist() for variable in model.optimizer.variables]
    expected, cold = next_step(model), mount()
    assert len(os.listdir(cold.runs / "sharded")) > 3
    for name in ("weights", "sharded", "archive", "legacy"):
        assert_layers(cold, f"{name}/1", live)
        shown = [value.tolist() for value in layers(cold, f"{name}/1", "optimizer").values()]
        assert sorted(shown, key=str) == sorted(moments, key=str)
        if name in ("archive", "legacy"):
            loaded = keras.models.load_model(cold.latest(name))
        else:
            (loaded := network()).load_weights(cold.latest(name))
        assert_equal(weights(loaded), live)
        if name != "legacy":  # Keras 3 restores no optimizer from such a file, on any disk
            loaded.run_eagerly = True
            assert_equal(next_step(loaded), expected)


def test_a_sharded_keras_save_is_incomplete_elsewhere_until_its_last_shard(mount, monkeypatch):
    from keras.src.saving.saving_lib import ShardedH5IOStore

    first, other, seen = mount(), mount(), []
    close = ShardedH5IOStore.close

    def close_and_look(store):
        close(store)
        seen.append((other.index("k/1")["complete"], "model.pt" in os.listdir(other.models / "k/1")))

    monkeypatch.setattr(ShardedH5IOStore, "close", close_and_look)
    (first.runs / "k").mkdir()
    network().save_weights(first.runs / "k/cp-1.weights.json", max_shard_size=SHARD_GB)
    assert len(seen) > 2
    assert seen == [(False, False)] * (len(seen) - 1) + [(True, True)]


def test_a_checkpoint_manager_keeps_two_steps_and_resumes(mount):
    import tensorflow as tf

    first, model = mount(), network()
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(model=model), first.runs / "tf", max_to_keep=2)
    for _ in range(5):
        next_step(model)
        manager.save()
    first.flush()
    cold, loaded = mount(), network()
    assert sorted(os.listdir(cold.models / "tf")) == ["4", "5", "latest"]
    files = [f"ckpt-{step}.{end}" for step in (4, 5) for end in ("data-00000-of-00001", "index")]
    assert sorted(os.listdir(cold.runs / "tf")) == sorted(os.listdir(first.runs / "tf")) == ["checkpoint", *files]
    assert_layers(cold, "tf/5", weights(model, "net."))
    assert str(cold.latest("tf")) == tf.train.latest_checkpoint(cold.runs / "tf")
    tf.train.Checkpoint(model=loaded).restore(str(cold.latest("tf"))).assert_consumed()
    assert_equal(next_step(loaded), next_step(model))


def test_v1_savers_saved_models_and_hash_tables_load(mount):
    import tensorflow as tf

    def tables():
        lookup = tf.lookup.experimental
        dense = lookup.DenseHashTable(tf.int64, tf.float32, [0.0, 0.0], -1, -2, initial_num_buckets=16)
        return {"dense": dense, "words": lookup.MutableHashTable(tf.string, tf.float32, [0.0, 0.0])}

    v1, first = tf.compat.v1, mount()
    (first.runs / "v1").mkdir()
    graph = tf.Graph()
    with graph.as_default(), v1.Session() as session:
        rows = v1.get_variable("rows", (9, 2), partitioner=v1.fixed_size_partitioner(3))
        train, whole = v1.train.AdamOptimizer().minimize(tf.reduce_sum(tf.square(rows))), rows.as_tensor()
        session.run(v1.global_variables_initializer())
        session.run(train)
        saver = v1.train.Saver(sharded=True)
        saver.save(session, str(first.runs / "v1/model.ckpt"), global_step=7)
        saved = session.run(whole)
        session.run(train)
        expected = session.run(whole)
    module = tf.Module()
    module.kernel = tf.Variable(X)
    tf.saved_model.save(module, str(first.runs / "serving/1"))
    live, keys = tables(), {"dense": np.int64([3, 40, 500]), "words": np.array([b"a", b"long", b"c"])}
    for name, table in live.items():
        table.insert(keys[name], X[:3, :2])
    tf.train.Checkpoint(**live).save(str(first.runs / "tables/ckpt"))

    cold = mount()
    assert_layers(cold, "v1/7", {"rows": saved})
    with v1.Session(graph=graph) as session:
        saver.restore(session, str(cold.latest("v1")))
        session.run(train)
        np.testing.assert_array_equal(session.run(whole), expected)
    assert_layers(cold, "serving/1", {"kernel": X})
    np.testing.assert_array_equal(tf.saved_model.load(str(cold.latest("serving"))).kernel, X)
    shown, loaded = layers(cold, "tables/1"), tables()
    tf.train.Checkpoint(**loaded).restore(str(cold.latest("tables"))).assert_consumed()
    for name, table in loaded.items():
        assert sorted(shown[f"{name}.keys"]) == sorted(keys[name])
        np.testing.assert_array_equal(live[name].lookup(shown[f"{name}.keys"]), shown[f"{name}.values"])
        np.testing.assert_array_equal(table.lookup(keys[name]), X[:3, :2])
