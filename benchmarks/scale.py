"""A large store, a large file, many at once, and what the collector leaves. Run as: python -m benchmarks.scale"""

import argparse
import os
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks import contenders, measuring
from benchmarks.workloads import workloads
from ckptfs.store.log import records, snapshots
from ckptfs.store.log.chunk_index import PACKS
from ckptfs.store.log.commit_log import SNAPSHOT_EVERY
from ckptfs.store.log.edits import Put
from ckptfs.store.log.entries import Content, File
from ckptfs.store.log.replay import key_of
from ckptfs.store.log.state import Commit
from ckptfs.store.store import open_store
from tests.mounting import ckptfs


def fill(server, bucket, count):
    """A commit for each file, and a snapshot as far behind as one gets. The commits are sent in parallel."""
    with contenders.scratch() as cache, ThreadPoolExecutor(8) as pool:
        store = open_store(f"s3://{bucket}", server.endpoint, cache_dir=str(cache))
        upload = store.upload()
        pieces = [upload.add(b"file %d" % number) for number in range(count)]
        upload.finish()

        def commit(number):
            piece = pieces[number - 1]
            file = File(Content(os.urandom(12), piece.size, pieces=(piece,)), 0o644, 0)
            edit = Put(b"run-%d/file-%d" % (number // 100, number), 0, file)
            packs = tuple(upload.packs) if number == 1 else ()
            made = Commit(number, store.backend.now(), b"filler", number, packs, (edit,))
            store.backend.create(key_of(number), records.seal(made))

        behind = count - SNAPSHOT_EVERY + 1
        list(pool.map(commit, range(1, behind + 1)))
        snapshots.write(store.backend, store.log.refresh(), store.log.index.image())
        list(pool.map(commit, range(behind + 1, count + 1)))
        store.close()


def large_store(server, count):
    rows = []
    for files in (0, count):
        bucket, mounts, saves = server.new_bucket(), [], []
        if files:
            fill(server, bucket, files)
        for last in (False, False, True):
            began = time.perf_counter()
            with contenders.ckptfs(server, bucket, make_directory=last) as machine:
                mounts.append(time.perf_counter() - began)
                for number in range(300 * last):
                    began = time.perf_counter()
                    machine.save({"w": torch.rand(1000)}, f"step-{number}.pt")
                    saves.append(1000 * (time.perf_counter() - began))
                memory = measuring.peak_memory(machine.mount.pid)
        figures = (statistics.median(mounts), statistics.median(saves), statistics.mean(saves))
        rows.append([f"{files:,}", *(f"{figure:.2f}" for figure in figures), f"{memory:.0f}"])
    measuring.print_table(["Files and commits", "Mount, s", "Small save, median ms", "Mean ms", "Peak MiB"], rows)


def large_file(server, gigabytes):
    bucket, rows = server.new_bucket(), []
    state = {f"layer.{number}": torch.randn(25_000_000) for number in range(10 * gigabytes)}
    with contenders.ckptfs(server, bucket) as machine:
        began = time.perf_counter()
        machine.save(state, "step-1.pt")
        rows.append(["save", f"{time.perf_counter() - began:.1f}", f"{measuring.peak_memory(machine.mount.pid):.0f}"])
    sums = {name: state.pop(name).view(torch.int32).sum() for name in list(state)}
    with contenders.ckptfs(server, bucket) as machine:
        began = time.perf_counter()
        state = machine.load("step-1.pt")
        seconds = time.perf_counter() - began
        rows.append(["cold load", f"{seconds:.1f}", f"{measuring.peak_memory(machine.mount.pid):.0f}"])
    assert all(state[name].view(torch.int32).sum() == expected for name, expected in sums.items())
    measuring.print_table([f"{gigabytes} GB file", "Seconds", "Daemon's peak MiB"], rows)


def many_at_once(server):
    """Eight ranks load their files while four more save theirs."""
    bucket = server.new_bucket()

    def state():
        return {f"layer.{number}": torch.randn(5_000_000) for number in range(20)}

    with contenders.ckptfs(server, bucket) as machine:
        for rank in range(8):
            machine.save(state(), f"rank-{rank}.pt")
    states = [state() for _ in range(4)]
    with contenders.ckptfs(server, bucket) as machine, ThreadPoolExecutor(12) as pool:
        stored, began = server.stored_bytes(bucket), time.perf_counter()
        copies = [["cp", machine.directory / f"rank-{rank}.pt", os.devnull] for rank in range(8)]
        jobs = [pool.submit(subprocess.run, command, check=True) for command in copies]
        jobs += [pool.submit(machine.save, each, f"new-{rank}.pt") for rank, each in enumerate(states)]
        for job in jobs:
            job.result()
        seconds, fetched = time.perf_counter() - began, machine.mount.status()["fetched_bytes"] / stored
        row = [f"{seconds:.1f}", f"{fetched:.2f}", f"{measuring.peak_memory(machine.mount.pid):.0f}"]
    measuring.print_table(["8 loads and 4 saves of 400 MB, s", "Fetched / stored", "Daemon's peak MiB"], [row])


def collected(server):
    rows = []
    for work, steps in workloads().items():
        bucket = server.new_bucket()
        with contenders.ckptfs(server, bucket) as machine:
            for number, step in enumerate(steps):
                machine.save(step, f"step-{number}.pt")
            size = os.path.getsize(machine.directory / "step-1.pt")
            os.unlink(machine.directory / "step-0.pt")
        with contenders.scratch() as cache:
            ckptfs("gc", f"s3://{bucket}", "--grace", "0", "--endpoint-url", server.endpoint, "--cache-dir", cache)
        assert any(server.client.list_objects(bucket, PACKS))
        rows.append([work, f"{server.stored_bytes(bucket) / size:.2f}"])
    measuring.print_table(["Work", "Stored / the one step left"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=100_000)
    parser.add_argument("--gigabytes", type=int, default=10)
    parser.add_argument("--only", choices=["store", "file", "parallel", "collector"])
    options = parser.parse_args()
    parts = {
        "store": lambda server: large_store(server, options.files),
        "file": lambda server: large_file(server, options.gigabytes),
        "parallel": many_at_once,
        "collector": collected,
    }
    for name, part in parts.items():
        if options.only in (None, name):
            with measuring.server() as server:
                part(server)
            print()


if __name__ == "__main__":
    main()
