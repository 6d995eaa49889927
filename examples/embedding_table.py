"""python examples/embedding_table.py STORE: a TensorFlow hash table under sparse Adagrad, loaded by two workers."""

import sys

import tensorflow as tf

import ckptfs


def hash_table(default):
    return tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, [default] * 16)


rows, accumulator = hash_table(0.0), hash_table(0.1)
run = ckptfs.open(sys.argv[1], "embedding-example")
for step in range(1, 4):
    keys = tf.unique(tf.random.uniform([1000], maxval=5000, dtype=tf.int64)).y
    gradient = rows.lookup(keys) - 1
    accumulator.insert(keys, accumulator.lookup(keys) + gradient**2)
    rows.insert(keys, rows.lookup(keys) - 0.5 * gradient / tf.sqrt(accumulator.lookup(keys)))
    run.save(step, users=ckptfs.Table(rows, accumulator=accumulator))

parts = [hash_table(0.0), hash_table(0.0)]
for worker, part in enumerate(parts):
    run.load(users=ckptfs.Table(part, worker=worker, workers=2))

print(run.steps(), [int(part.size()) for part in parts], run.rows("users", keys[:1])[0, :2])
