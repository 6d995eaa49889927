"""Saves and loads a file that is far larger than the cache's disk, with `gc --grace 0s` in a loop beside it.

python -m benchmarks.larger_than_disk. It needs root, for a tmpfs. The tensors are views of one mapped file.
"""

import argparse
import functools
import multiprocessing
import os
import subprocess
import time
import warnings

import fsspec
import h5py
import numpy as np
import psutil
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from benchmarks import contenders, measuring
from ckptfs.store.collector import collect
from ckptfs.store.store import open_store
from tests.local_faults import small_disk
from tests.mounting import Mount

MIB = 1 << 20
TENSOR_BYTES = 50 * MIB + 4000


def make_weights(path, size):
    rng, count = np.random.default_rng(0), size // TENSOR_BYTES
    with open(path, "wb") as file:
        for _ in range(count):
            file.write(rng.random(TENSOR_BYTES // 4, np.float32))
    rows = np.memmap(path, np.float32, "c").reshape(count, -1)
    return {f"w{number:03}": torch.from_numpy(row) for number, row in enumerate(rows)}


def save_h5(weights, target):
    with h5py.File(target, "w") as file:
        for name, tensor in weights.items():
            file[name] = tensor.numpy()


def collect_for_ever(url, endpoint, cache):
    store = open_store(url, endpoint, cache_dir=cache)
    while True:
        collect(store, 0)
        time.sleep(0.2)


def is_right(file, weights):
    """Whether the file has each tensor's bytes, in order. Reading it through stands for a load."""
    position = 0
    for tensor in weights.values():
        wanted = tensor.numpy().view(np.uint8)
        file.seek(position)
        position += file.read(64 << 10).index(wanted[:16].tobytes())
        file.seek(position)
        if not np.array_equal(np.frombuffer(file.read(TENSOR_BYTES), np.uint8), wanted):
            return False
        position += TENSOR_BYTES
    return True


def through_mount(write, weights, url, endpoint, disk):
    here = Mount(url, endpoint, disk).start()
    try:
        began = time.perf_counter()
        write(here.runs / "step-1")
        seconds, cpu, status = time.perf_counter() - began, sum(psutil.Process(here.pid).cpu_times()[:2]), here.status()
        [path] = [path for path in here.runs.rglob("*") if path.stat().st_size > TENSOR_BYTES]
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            assert is_right(file, weights)
        return seconds, cpu, status["sent_bytes"], status["fetched_bytes"], f"{measuring.peak_memory(here.pid):.0f}"
    finally:
        here.remove()


def through_fsspec(write, weights, url, endpoint, disk):
    files = fsspec.filesystem("ckptfs", store=url, endpoint_url=endpoint, cache_dir=disk, skip_instance_cache=True)
    began, cpu, store = time.perf_counter(), time.process_time(), files._connection.saver.store
    with files.open("step-1", "wb") as file:
        write(file)
    figures = time.perf_counter() - began, time.process_time() - cpu, store.sender.sent_bytes, store.fetched_bytes
    with files.open("step-1", "rb") as file:
        assert is_right(file, weights)
    return *figures, ""


def measure(way, write, weights, server, directory):
    url = f"s3://{(bucket := server.new_bucket())}/store"
    arguments = url, server.endpoint, directory / "collector"
    collector = multiprocessing.get_context("fork").Process(target=collect_for_ever, args=arguments)
    collector.start()
    try:
        with small_disk(directory / bucket, "256m") as disk:
            figures = way(write, weights, url, server.endpoint, disk)
        assert collector.is_alive()
        return figures
    finally:
        collector.kill()
        server.empty(bucket)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=4096)
    parser.add_argument("rows", nargs="*", help="such as mount:torch.save or fsspec:h5py; by default all")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    with measuring.server() as server, contenders.scratch() as directory:
        weights = make_weights(directory / "weights", options.megabytes * MIB)
        size = len(weights) * TENSOR_BYTES
        writers = {
            "torch.save": functools.partial(torch.save, weights),
            "safetensors": functools.partial(safetensors.torch.save_file, weights),
            "DCP": lambda path: dcp.save(weights, checkpoint_id=path),
            "h5py": functools.partial(save_h5, weights),
            "cp": lambda path: subprocess.run(["cp", directory / "weights", path], check=True),
        }
        measuring.print_table(["Way", "Seconds", "CPU seconds", "Sent / size", "Fetched / size", "Peak MiB"], [])
        for row in options.rows or [*(f"mount:{name}" for name in writers), "fsspec:torch.save", "fsspec:h5py"]:
            way, name = row.split(":")
            way = through_mount if way == "mount" else through_fsspec
            seconds, cpu, sent, fetched, peak = measure(way, writers[name], weights, server, directory)
            print(
                f"| {row} | {seconds:.0f} | {cpu:.1f} | {sent / size:.2f} | {fetched / size:.2f} | {peak} |", flush=True
            )


if __name__ == "__main__":
    main()
