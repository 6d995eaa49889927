"""Run by real MXNet: mxnet_job.py save|load MOUNT. Prints the live weights as JSON."""

import json
import os
import sys

import mxnet as mx

action, mount = sys.argv[1:]
net = mx.gluon.nn.HybridSequential(prefix="net_")
net.add(mx.gluon.nn.Dense(3, in_units=2, prefix="fc_"))
net.initialize()
net.hybridize()
trainer = mx.gluon.Trainer(net.collect_params(), "adam")


def listed(arrays):
    return {name: array.asnumpy().tolist() for name, array in arrays.items()}


def step():
    with mx.autograd.record():
        loss = net(mx.nd.ones((1, 2))).square()
    loss.backward()
    trainer.step(1)
    return listed({"0.weight": net[0].weight.data(), "0.bias": net[0].bias.data()})


if action == "save":
    for name in ("gluon", "symbol"):
        os.mkdir(f"{mount}/runs/{name}")
    saved = step()
    net.save_parameters(f"{mount}/runs/gluon/net-0001.params")
    trainer.save_states(f"{mount}/runs/gluon/net-0001.states")
    net.export(f"{mount}/runs/symbol/net", 1)
    print(json.dumps({"saved": saved, "next": step()}))
else:
    net.load_parameters(f"{mount}/runs/gluon/net-0001.params")
    trainer.load_states(f"{mount}/runs/gluon/net-0001.states")
    arguments = mx.model.load_checkpoint(f"{mount}/runs/symbol/net", 1)[1]
    rendered = mx.nd.load(f"{mount}/models/gluon/1/model.params")
    print(json.dumps({"next": step(), "arguments": listed(arguments), "rendered": listed(rendered)}))
