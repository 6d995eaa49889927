"""Runs in MXNet's own environment, in a folder of checkpoints: `save` writes its own, and `load` runs the others'."""

import sys
from pathlib import Path

import mxnet as mx
import numpy as np
from architectures import SHAPES, inputs, mxnet_model, trained


def outputs(name, model):
    return model(mx.nd.array(inputs(name))).asnumpy()


for name in SHAPES:
    if sys.argv[1] == "save":
        model = mxnet_model(name)
        model.initialize()
        outputs(name, model)
        model.save_parameters(f"{name}-fresh.params")
        for seed, parameter in enumerate(model.collect_params().values()):
            parameter.set_data(mx.nd.array(trained(parameter.name, parameter.shape, 2000 + seed)))
        model.save_parameters(f"{name}.params")
        np.save(f"{name}.params.npy", outputs(name, model))
    for path in Path().glob(f"{name}-from*.params"):
        model = mxnet_model(name)
        model.load_parameters(str(path))
        np.save(f"{path}.npy", outputs(name, model))
