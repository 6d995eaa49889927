"""Each format's save and cold load through a mount and on a local disk, and listing a step of many tensors."""

import argparse
import os
import shutil
import subprocess

import h5py
import keras
import numpy as np
import safetensors.torch
import tensorflow as tf
import torch
import torch.distributed.checkpoint as dcp

from benchmarks import contenders, measuring
from tests.servers import REPOSITORY

WIDTH = 1024
# Python starts and imports MXNet outside the time that this prints.
MXNET = """
import sys, time, mxnet as mx
action, path, layers, width = *sys.argv[1:3], *map(int, sys.argv[3:])
arrays = {f"w{at}": mx.nd.random.normal(shape=(width, width)) for at in range(layers if action == "save" else 0)}
mx.nd.waitall()
began = time.perf_counter()
mx.nd.save(path, arrays) if action == "save" else mx.nd.load(path)
mx.nd.waitall()
print(time.perf_counter() - began)
"""


def formats(layers):
    """By name: a file name, and the framework's own calls that save the same weights there and load them."""
    dense = [keras.layers.Dense(WIDTH, use_bias=False) for _ in range(layers)]
    model = keras.Sequential([keras.Input((WIDTH,)), *dense])
    arrays = {f"w{at}": array for at, array in enumerate(model.get_weights())}
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    checkpoint = tf.train.Checkpoint(model=model)

    def save_hdf5(path):
        with h5py.File(path, "w") as file:
            file.update(arrays)

    def load_hdf5(path):
        with h5py.File(path) as file:
            return [dataset[()] for dataset in file.values()]

    return {
        "torch.save": ("1.pt", lambda path: torch.save(tensors, path), torch.load),
        "safetensors": (
            "1.safetensors",
            lambda path: safetensors.torch.save_file(tensors, path),
            lambda path: [mapped.clone() for mapped in safetensors.torch.load_file(path).values()],
        ),
        "torch.distributed.checkpoint": (
            "1",
            lambda path: dcp.save(tensors, checkpoint_id=path, no_dist=True),
            lambda path: dcp.load(tensors, checkpoint_id=path, no_dist=True),
        ),
        "Keras .weights.h5": ("1.weights.h5", model.save_weights, model.load_weights),
        "Keras .keras": ("1.keras", model.save, model.load_weights),
        "tf.train.Checkpoint": ("ckpt-1", checkpoint.write, lambda path: checkpoint.read(path).assert_consumed()),
        "h5py": ("1.h5", save_hdf5, load_hdf5),
        "np.savez": ("1.npz", lambda path: np.savez(path, **arrays), lambda path: dict(np.load(path))),
        "MXNet": ("1.params", None, None),
    }


def leave_page_cache(directory):
    for path in filter(os.path.isfile, directory.rglob("*")):
        with path.open() as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_formats(server, layers, repeat):
    timings = measuring.Timings()

    def measure(name, action, place, call, path):
        if call:
            with timings.of(f"{name}: {action}", place):
                call(str(path))
        else:
            command = [REPOSITORY / ".venv-mxnet/bin/python", "-c", MXNET, action, path, str(layers), str(WIDTH)]
            timings.add(f"{name}: {action}", place, float(subprocess.check_output(command)))

    for name, (file, save, load) in list(formats(layers).items()) * repeat:
        with contenders.scratch() as disk:
            if save:  # the first call imports and traces
                save(str(disk / file))
                load(str(disk / file))
            (disk / "timed").mkdir()
            measure(name, "save", "local disk", save, disk / "timed" / file)
            leave_page_cache(disk)
            measure(name, "cold load", "local disk", load, disk / "timed" / file)
        bucket = server.new_bucket()  # or the weights would be stored already
        for action, call in (("save", save), ("cold load", load)):
            with contenders.ckptfs(server, bucket) as machine:
                measure(name, action, "ckptfs", call, machine.directory / file)
    timings.report()


def time_listing(server, count):
    bucket = server.new_bucket()
    with contenders.scratch() as disk, contenders.ckptfs(server, bucket) as machine:
        torch.save({f"blocks.{at}.mlp.weight": torch.full((4, 4), float(at)) for at in range(count)}, disk / "1.pt")
        shutil.copyfile(disk / "1.pt", machine.directory / "1.pt")
        saving = measuring.peak_memory(machine.mount.pid)
    timings = measuring.Timings()
    with contenders.ckptfs(server, bucket) as machine:
        for shown in ("STEP", "STEP/layers"):
            with timings.of(f"ls {shown}, {count:,} tensors", "ckptfs"):
                listed = subprocess.check_output(["ls", machine.mount.models / shown.replace("STEP", "model/1")])
        assert len(listed.split()) == count
        rows = [
            ["saving that step", f"{saving:.0f}"],
            ["listing it", f"{measuring.peak_memory(machine.mount.pid):.0f}"],
        ]
    timings.report()
    print()
    measuring.print_table(["The daemon's peak memory", "MiB"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=256, help="the size of the weights; 0 for the listing alone")
    parser.add_argument("--tensors", type=int, default=100_000, help="in the step that is listed")
    parser.add_argument("--repeat", type=int, default=1)
    options = parser.parse_args()
    with measuring.server() as server:
        if options.mib:
            time_formats(server, -(-(options.mib << 20) // (4 * WIDTH**2)), options.repeat)
            print()
        time_listing(server, options.tensors)


if __name__ == "__main__":
    main()
