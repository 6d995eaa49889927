"""python examples/train_keras.py STORE: a `fit` that resumes, and a SavedModel for serving."""

import sys

import keras
import numpy as np

import ckptfs

inputs = np.random.default_rng(0).random((64, 8))
model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(32, activation="relu"), keras.layers.Dense(1)])
model.compile("adam", "mse")

run = ckptfs.open(sys.argv[1], "keras-example")
callback = ckptfs.KerasCallback(run, every_steps=4, keep_last=2, rng=ckptfs.Generators())
model.fit(inputs, inputs.sum(axis=1), batch_size=16, epochs=3, callbacks=[callback], verbose=0)
run.export(run.steps()[-1], model)

print(run.steps(), run.metadata())
