"""python examples/mxnet_epochs.py STORE: writes and reads MXNet's checkpoint files, with no MXNet installed."""

import json
import sys

import numpy as np

import ckptfs

inputs = [{"op": "null", "name": name, "inputs": []} for name in ("data", "fc_weight", "fc_bias")]
dense = {"op": "FullyConnected", "name": "fc", "attrs": {"num_hidden": "2"}, "inputs": [[0, 0], [1, 0], [2, 0]]}
symbol = json.dumps({"nodes": [*inputs, dense], "arg_nodes": [0, 1, 2], "heads": [[3, 0]]})

run = ckptfs.open(sys.argv[1], "mxnet-example")
run.save_mxnet(1, symbol, {"fc_weight": np.eye(2, dtype="float32"), "fc_bias": np.zeros(2, "float32")}, {})
symbol, arg_params, aux_params = run.load_mxnet(1)

print(run.steps(), list(arg_params))
