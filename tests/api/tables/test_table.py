import numpy as np
import pytest

import ckptfs
from ckptfs.adapters.tensorflow import dense_tables
from ckptfs.errors import NotFound, UsageError
from ckptfs.operations.pruning import carry_out
from ckptfs.operations.retention import Policy
from ckptfs.store.collector import collect
from tests.api.inspecting import assert_same, fetched, step_of, stored


def by_key(keys, rows):
    order = np.argsort(keys)
    return np.asarray(keys)[order], np.asarray(rows)[order]


def test_changing_one_row_in_a_hundred_stores_under_five_percent_at_every_save(run, machine, store):
    random = np.random.default_rng(0)
    keys, rows = random.integers(-(2**63), 2**63, 20_000), random.standard_normal((20_000, 48), np.float32)
    run.save(0, users=ckptfs.Table((keys, rows)))
    for step in range(1, 46):  # long enough for dead rows to be cleaned out
        changed = random.choice(len(keys), 200, replace=False)
        rows[changed] = random.standard_normal((200, 48))
        keys[changed[:20]] = random.integers(-(2**63), 2**63, 20)  # some keys come, and some go
        before = stored(store)
        (machine() if step == 30 else run).save(step, users=ckptfs.Table((keys, rows)))
        assert stored(store) - before < 0.05 * rows.nbytes
    assert step_of(run, 45).arrays()["rows"].shape[0] < 1.4 * len(keys)
    carry_out(run.connection.saver.store, run.connection.models, "m", Policy(keep_last=1))
    collect(run.connection.saver.store, grace=0)
    assert stored(store) < 1.8 * rows.nbytes
    assert_same(machine().read("users").columns["rows"], by_key(keys, rows))


def test_any_series_of_changes_comes_back(run):
    random, columns, saved = np.random.default_rng(1), {"rows": {}, "moment": {}}, []
    for step in range(25):
        for column in columns.values():
            for key in random.integers(0, 3000, random.choice([0, 1, 40, 2000])).tolist():
                column[key] = random.integers(0, 2, 8) * 1.0  # a row often returns to an earlier value
            for key in random.integers(0, 3000, random.choice([0, 0, 30, 9000])).tolist():
                column.pop(key, None)
        pairs = {
            name: (np.array(list(it), np.int64), np.array(list(it.values())).reshape(-1, 8))
            for name, it in columns.items()
        }
        run.save(step, table=ckptfs.Table(**pairs))
        saved.append({name: by_key(*pair) for name, pair in pairs.items()})
    assert_same([run.read("table", step).columns for step in range(25)], saved)


def test_rows_by_key_take_no_full_read(run, machine):
    random = np.random.default_rng(2)
    keys, rows = random.integers(0, 2**64, 20_000, np.uint64), random.standard_normal((20_000, 64), np.float32)
    run.save(1, users=ckptfs.Table((keys, rows), count=(keys[::-1], np.arange(20_000))))
    cold, wanted = machine(), np.array([[5, 17_000], [5, 900]])
    assert_same(cold.rows("users", keys[wanted]), rows[wanted])
    assert fetched(cold) < rows.nbytes / 10
    assert run.rows("users", [int(keys[0])], slot="count").tolist() == [19_999]
    with pytest.raises(NotFound, match="has no key 7 "):
        run.rows("users", [7])
    with pytest.raises(UsageError, match="are uint64"):
        run.rows("users", [-1])


def test_a_column_may_be_a_torch_parameter_or_one_number_for_each_key(run):
    import torch

    weight = torch.nn.Parameter(torch.arange(6.0).reshape(3, 2).bfloat16())
    run.save(1, t=ckptfs.Table((torch.arange(3), weight), seen=([0, 1, 2], [7, 8, 9]), workers=np.int64(1)))
    assert (run.rows("t", 2).tolist(), run.rows("t", 2).dtype.name) == ([4, 5], "bfloat16")
    assert run.rows("t", 2, slot="seen") == 9


def test_bad_tables_are_refused(run):
    for table, message in [
        (ckptfs.Table(([1, 1], np.ones((2, 2)))), "has a key twice"),
        (ckptfs.Table(([1.5], np.ones((1, 2)))), "integer keys"),
        (ckptfs.Table(([1], np.ones((2, 2)))), "a row of numbers for each"),
        (ckptfs.Table(([1], np.ones((1, 2), complex))), "a row of numbers for each"),
        (ckptfs.Table(([1], np.ones((1, 2))), worker=1, workers=2), "one worker's part"),
    ]:
        with pytest.raises(UsageError, match=message):
            run.save(1, users=table)


def test_sparse_adagrad_continues_in_tables_of_another_kind_order_and_split(run, natively):
    import tensorflow as tf

    def mutable(default, width=4):
        return tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, [default] * width)

    def dense(default):
        return tf.lookup.experimental.DenseHashTable(tf.int64, tf.float32, [default] * 4, -1, -2, initial_num_buckets=8)

    def train(rows, sums, keys):
        """TensorFlow's own sparse kernel, on the rows that a batch uses."""
        values, accumulator = tf.Variable(rows.lookup(keys)), tf.Variable(sums.lookup(keys))
        gradient = values - tf.cast(keys % 7, tf.float32)[:, None]
        tf.raw_ops.ResourceSparseApplyAdagrad(
            var=values.handle, accum=accumulator.handle, lr=0.5, grad=gradient, indices=tf.range(len(keys))
        )
        rows.insert(keys, values)
        sums.insert(keys[::-1], accumulator[::-1])

    keys = np.random.default_rng(3).integers(-(2**62), 2**62, 300)
    whole = dense(0.0), mutable(0.1)
    train(*whole, keys[:200])
    whole[0].erase(keys[:1])
    run.save(1, users=ckptfs.Table(whole[0], sums=whole[1]))
    train(*whole, keys[100:])
    for worker in range(3):
        part, own = (mutable(0.0), dense(0.1)), keys[keys % 3 == worker]
        part[0].insert(np.array([5]), np.ones((1, 4), np.float32))  # a load leaves none of what was there
        run.load(users=ckptfs.Table(part[0], sums=part[1], worker=worker, workers=3))
        train(*part, own[np.isin(own, keys[100:])])
        assert part[0].size() == np.isin(own, keys[1:]).sum()
        assert_same([table.lookup(own).numpy() for table in part], [table.lookup(own).numpy() for table in whole])
    with pytest.raises(UsageError, match=r"rows of 'users.rows' are float32 \(5,\) here"):
        run.load(users=ckptfs.Table(mutable(0.0, 5)))
    with pytest.raises(NotFound, match=r"users\.momentum"):
        run.load(users=ckptfs.Table(mutable(0.0), momentum=mutable(0.0)))
    natively(lambda directory: tf.train.Checkpoint(sums=whole[1]).write(str(directory / "ckpt-2")))
    assert_same(run.rows("sums", keys, 2), whole[1].lookup(keys).numpy())


def test_keys_past_the_signed_range_can_be_asked_for_as_python_integers(run):
    run.save(1, ids=ckptfs.Table((np.array([2**64 - 1, 2], "u8"), np.array([[1], [2]], "f4"))))
    assert run.rows("ids", [2, 2**64 - 1]).tolist() == [[2], [1]]


def test_a_hash_table_that_cannot_hold_the_keys_keeps_its_entries(run):
    import tensorflow as tf

    def holding(key, dtype):
        table = tf.lookup.experimental.MutableHashTable(dtype, tf.float32, 0.0)
        table.insert(tf.constant([key], dtype), [1.0])
        return table

    narrow, words = holding(5, tf.int32), holding("a", tf.string)
    run.save(1, wide=ckptfs.Table(holding(2**40, tf.int64)), bare=holding(1, tf.int64), own=ckptfs.Table(narrow))
    for objects in ({"wide": ckptfs.Table(narrow)}, {"wide": ckptfs.Table(words)}, {"bare": words}):
        with pytest.raises(UsageError, match="cannot hold the checkpoint's"):
            run.load(**objects)
    assert (narrow.size(), words.size()) == (1, 1)
    run.load(own=ckptfs.Table(other := holding(6, tf.int32)))
    assert other.export()[0].numpy().tolist() == [5]


KINDS = {
    "integers": lambda number: number**3 - 5000,
    "strings": lambda number: b"user-%d" % number**3,
    "vectors": lambda number: [number % 5, -number],
    "vectors of strings": lambda number: [b"a", b"%d" % number],
}


def dense_table(kind, sentinels=(-1, -2), default=-1.0):
    import tensorflow as tf

    empty, deleted = map(KINDS[kind], sentinels)
    dtype = tf.string if "strings" in kind else tf.int64
    return tf.lookup.experimental.DenseHashTable(dtype, tf.float32, default, empty, deleted, initial_num_buckets=512)


def churn(table, kind, seed, removed):
    """Gives all the keys that may have been in it."""
    random, keys = np.random.default_rng(seed), np.array([KINDS[kind](number) for number in range(400)], object)
    keys = keys if "strings" in kind else keys.astype(np.int64)
    for _ in range(3):
        table.remove(keys[random.choice(400, removed, replace=False)])
        for key in np.split(keys[random.choice(400, 200, replace=False)], 20):
            table.insert(key, random.random(10, np.float32))
    return keys


@pytest.mark.parametrize("removed", [0, 1, 60])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("route", ["api", "native", "buckets", "module"])
def test_a_dense_table_comes_back_as_its_lookups_showed_it(run, natively, monkeypatch, route, kind, removed):
    import tensorflow as tf

    def objects(table):
        return {"net": tf.train.Checkpoint(users=table)} if route == "module" else {"users": table}

    first, second = dense_table(kind), dense_table(kind, (-3, -4) if route in ("api", "native") else (-1, -2))
    keys = churn(first, kind, 0, removed)
    churn(second, kind, 1, 60)
    if route in ("buckets", "module"):
        monkeypatch.setattr(dense_tables, "_MOST_KEY_BYTES", 8)
    if route == "api":
        run.save(1, users=first)
    else:
        natively(lambda at: tf.train.Checkpoint(**objects(first), w=tf.Variable(1.0)).write(str(at / "ckpt-1")))
    run.load(**objects(second))
    expected = first.lookup(keys).numpy()
    assert_same(second.lookup(keys).numpy(), expected)
    assert second.size() == (first.size() if route in ("buckets", "module") else (expected >= 0).sum())
    assert removed < 60 or first.size() > (expected >= 0).sum()  # some keys are there twice


def test_a_dense_table_with_a_key_twice_is_a_column(run):
    table = dense_table("integers")
    keys = churn(table, "integers", 0, 60)
    run.save(1, users=ckptfs.Table(table))
    rows = table.lookup(keys).numpy()
    assert_same(run.read("users").columns["rows"], by_key(keys[rows >= 0], rows[rows >= 0]))


def test_a_dense_table_that_cannot_take_the_keys_keeps_its_entries(run, natively, monkeypatch):
    import tensorflow as tf

    first, second = dense_table("integers"), dense_table("integers", (1000, 5))
    first.insert(np.array([KINDS["integers"](5)]), [1.0])
    second.insert(np.array([3]), [2.0])
    run.save(1, users=first)
    natively(lambda at: tf.train.Checkpoint(users=first, w=tf.Variable(1.0)).write(str(at / "ckpt-2")))
    monkeypatch.setattr(dense_tables, "_MOST_KEY_BYTES", 8)
    for step, message in ((1, "its empty or deleted key"), (2, "saved as buckets")):
        with pytest.raises(UsageError, match=message):
            run.load(step, users=second)
    assert second.lookup(np.array([3])).numpy().tolist() == [2.0]
