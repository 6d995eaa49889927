"""A bucket that another S3 client filled: one layer's traffic, a cold load beside the peers, and many objects.

Run: python -m benchmarks.external
"""

import argparse
import io
import os
import statistics
import time
from contextlib import contextmanager

import numpy as np
import torch

from benchmarks import contenders, measuring
from benchmarks.workloads import KEPT, STEPS, training_states
from tests.mounting import ckptfs
from tests.servers import minio_server, use_test_credentials

LAYER = "transformer.h.3.ln_1.weight"


def one_checkpoint(server, chosen, repeat):
    bucket, timings, expected = server.new_bucket(), measuring.Timings(), training_states()[0]["model"]
    path = KEPT / f"distilgpt2-{STEPS[0]}.pt"
    server.client.fput_object(bucket, "model/step-1.pt", str(path), part_size=64 << 20)
    with contenders.ckptfs(server, bucket) as machine:
        layer = np.load(machine.mount.models / "model/1/layers" / f"{LAYER}.npy")
        assert torch.from_numpy(layer).equal(expected[LAYER])
        fetched = machine.mount.status()["fetched_bytes"]
    print(f"One layer of {path.stat().st_size / 1e6:.0f} MB fetched {fetched / 2**20:.2f} MiB.\n")
    for contender in chosen * repeat:
        with contender(server, bucket) as machine:
            # A ckptfs contender starts in runs/model, and a peer at the top of the bucket.
            name = "step-1.pt" if contender is contenders.ckptfs else "model/step-1.pt"
            with timings.of("cold load of a plain object", contender.__name__, 4 << 30):
                loaded = machine.load(name)["model"]
            assert all(loaded[key].equal(value) for key, value in expected.items())
    timings.report()
    seconds = [_seconds(ckptfs, "ls", f"s3://{bucket}", "--endpoint-url", server.endpoint) for _ in range(6)]
    print(f"\nckptfs ls: {seconds[0]:.2f} s the first time, then {statistics.median(seconds[1:]):.2f} s.\n")


def many_objects(server, data, count):
    """One object is put, and the rest are copies of it in the server's directory, which takes seconds, not minutes."""
    bucket = server.new_bucket()
    server.client.put_object(bucket, "first", io.BytesIO(b"data"), 4)
    stored = (data / bucket / "first/xl.meta").read_bytes()
    for number in range(count):
        directory = data / bucket / f"run-{number // 1000}/step-{number // 10 % 100}/shard-{number % 10}.pt"
        directory.mkdir(parents=True)
        (directory / "xl.meta").write_bytes(stored)
    began = time.perf_counter()
    with contenders.ckptfs(server, bucket) as machine:
        mount = machine.mount
        rows = [
            ("mount", time.perf_counter() - began),
            ("ls runs/", _seconds(os.listdir, mount.runs)),
            ("read a file", _seconds((mount.runs / "run-0/step-7/shard-3.pt").read_bytes)),
            ("first ls models/", _seconds(os.listdir, mount.models)),
            ("second ls models/", _seconds(os.listdir, mount.models)),
        ]
        assert len(os.listdir(mount.models)) == -(-count // 1000)
        measuring.print_table([f"{count:,} objects", "Seconds"], [(row, f"{seconds:.2f}") for row, seconds in rows])
        print(f"\nThe daemon's peak memory: {measuring.peak_memory(mount.pid):.0f} MiB")


def _seconds(action, *arguments):
    began = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - began


@contextmanager
def _server():
    use_test_credentials()
    with contenders.scratch() as directory, minio_server(directory) as server:
        os.environ["CKPTFS_CACHE_DIR"] = str(directory / "cache")
        yield server, directory / "data"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--objects", type=int, default=100_000)
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help="no peers")
    options = parser.parse_args()
    with _server() as (server, data):
        one_checkpoint(server, contenders.CONTENDERS[: 1 if options.alone else None], options.repeat)
        many_objects(server, data, options.objects)


if __name__ == "__main__":
    main()
