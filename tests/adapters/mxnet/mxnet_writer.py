"""Run by real MXNet in a directory. Beside each file that it saves or loads, it leaves the live values as `.npz`."""

import glob

import mxnet as mx
import numpy as np
from mxnet.gluon import nn


def record(path, arrays):
    values = {name: array.asnumpy() for name, array in arrays.items()}
    np.savez(f"{path}.npz", **{name: v.view("u2") if v.dtype.names else v for name, v in values.items()})


def save(path, arrays):
    mx.nd.save(path, arrays)
    record(path, arrays if isinstance(arrays, dict) else {str(index): array for index, array in enumerate(arrays)})


def holes(*shape):
    return mx.nd.array(rng.normal(size=shape) * (rng.random(shape) < 0.2) + 0.0)


rng = np.random.default_rng(0)
for path in glob.glob("given/classic-*.params"):
    record(path, mx.nd.load(path))

net = nn.HybridSequential()
net.add(nn.Conv2D(2, 3), nn.BatchNorm(), nn.Dense(3))
net.initialize()
net.hybridize()
net(mx.nd.ones((1, 1, 5, 5)))
net.save_parameters("gluon.params")
record("gluon.params", {name: value.data() for name, value in net._collect_params_with_prefix().items()})
net.export("export", epoch=7)
live = {("aux:" if "running" in name else "arg:") + name: value.data() for name, value in net.collect_params().items()}
record("export-0007.params", live)

symbol = mx.sym.BatchNorm(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=2, name="fc"), name="bn")
module = mx.mod.Module(symbol, label_names=None)
module.bind([("data", (1, 3))])
module.init_params()
module.init_optimizer()
module.save_checkpoint("net", 1, save_optimizer_states=True)
mx.model.save_checkpoint("net", 2, symbol, *module.get_params())
kinds = zip(("arg", "aux"), module.get_params(), strict=True)
record("net-0002.params", {f"{kind}:{name}": value for kind, values in kinds for name, value in values.items()})

dtypes = "float32", "float64", "float16", "uint8", "int32", "int8", "int64"
save("list.params", [mx.nd.array(rng.integers(0, 99, (2, 3)), dtype=dtype) for dtype in dtypes])
sparse = {
    "rows": holes(9, 2).tostype("row_sparse"),
    "cube": holes(9, 1, 2).tostype("row_sparse"),
    "unsorted rows": mx.nd.sparse.row_sparse_array(([[1, 2], [3, 4], [5, 6]], [4, 0, 2]), shape=(6, 2)),
    "csr": holes(5, 7).tostype("csr"),
    "no rows": mx.nd.sparse.zeros("row_sparse", (3, 4)),
    "no values": mx.nd.sparse.zeros("csr", (3, 4)),
}
save("sparse.params", sparse)
save("blocks.params", {"rows": holes(200_000, 3).tostype("row_sparse"), "csr": holes(900, 700).tostype("csr")})
mx.nd.save("absurd.params", {"w": mx.nd.sparse.row_sparse_array(([[1, 2]], [7]), shape=(10**9, 2))})

mx.npx.set_np()
arrays = {"scalar": mx.np.array(2.5), "empty": mx.np.zeros((0, 3)), "mask": mx.np.array([1, 0], dtype="bool")}
mx.npx.save("numpy.params", arrays)
record("numpy.params", arrays)
record("given/numpy.params", mx.npx.load("given/numpy.params"))
