"""A directory store of ten million tiny chunks, in real packs and commits. Run as: python -m benchmarks.many_chunks"""

import argparse
import os
import statistics
import subprocess
import sys
import time

import psutil

from benchmarks import contenders, measuring
from ckptfs.store.data import codec
from ckptfs.store.log import records
from ckptfs.store.log.chunk_index import PACKS, Pack, PackedChunk
from ckptfs.store.log.edits import Put, Remove
from ckptfs.store.log.entries import Content, File, Piece
from ckptfs.store.log.state import Commit
from ckptfs.store.store import open_store
from tests.mounting import Mount
from tests.servers import wait_until
from tests.storing import checkpoint, floats

STEP_CHUNKS, CHUNK_SIZE = 10_000, 16


def name_of(step):
    return b"model/step-%d.safetensors" % step


def commit_file(store, step, pieces, packs=()):
    upload = store.upload()
    listed = upload.add(records.dump(pieces))
    upload.finish()
    file = File(Content(os.urandom(12), CHUNK_SIZE * len(pieces), pieces=(listed,), indirect=True), 0o644, 0)
    store.append(lambda _: Commit(sequence=1, packs=(*packs, *upload.packs), edits=(Put(name_of(step), 0, file),)))


def generate(path, steps, pack_chunks):
    """A commit for each step, and snapshots as the writer makes them."""
    header = bytes(codec.encode(os.urandom(CHUNK_SIZE), 1))[:-CHUNK_SIZE]  # random bytes are stored plain
    with contenders.scratch() as cache:
        store = open_store(path, cache_dir=str(cache))
        store.prepare_to_write()
        for step in range(steps):
            packs = []
            for _ in range(STEP_CHUNKS // pack_chunks):
                data, name = os.urandom(CHUNK_SIZE * pack_chunks), f"0-{os.urandom(16).hex()}"
                chunks = [data[start : start + CHUNK_SIZE] for start in range(0, len(data), CHUNK_SIZE)]
                store.backend.put(PACKS + name, [header + header.join(chunks)])
                length = len(header) + CHUNK_SIZE
                packs.append(Pack(name, tuple(PackedChunk(records.digest_of(chunk), length) for chunk in chunks)))
            commit_file(store, step, [Piece(CHUNK_SIZE, it.digest) for pack in packs for it in pack.chunks], packs)
        store.close()


def make_garbage(path, steps):
    """Remove these steps. The first leaves a third of its chunks behind, which the collector has to move."""
    with contenders.scratch() as cache:
        store = open_store(path, cache_dir=str(cache))
        content = store.log.state.root.children["model"].children[f"step-{steps[0]}.safetensors"].content
        commit_file(store, steps[0], store.pieces(content).pieces[::3])
        store.commit(lambda _: [Remove(name_of(step), 0) for step in steps[1:]])
        store.close()


def command_row(name, *arguments):
    """Runs a command with an empty cache."""
    with contenders.scratch() as cache:
        began = time.perf_counter()
        command = [sys.executable, "-m", "ckptfs", name, *arguments, "--cache-dir", cache]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            peak = watch(process.pid)
            _, status, used = os.wait4(process.pid, 0)
        assert status == 0
        return [name, f"{time.perf_counter() - began:.1f}", f"{used.ru_utime + used.ru_stime:.1f}", f"{peak:.0f}"]


def watch(pid, meanwhile=lambda: time.sleep(0.02)):
    """The peak memory of a process, in MiB, once it has ended."""
    peak = 0
    try:
        while True:
            peak = measuring.peak_memory(pid)
            meanwhile()
    except (StopIteration, OSError):
        return peak


def mounted_rows(path, steps):
    """Mounts, saves alone, and saves while the mount's own collector is at work."""
    with contenders.scratch() as home:
        began, mount, saves = time.perf_counter(), Mount(path, "", home), []

        def save():
            step = steps + len(saves)
            data = checkpoint(**{f"w{number}": floats(10 * step + number, 500_000) for number in range(8)})
            began = time.perf_counter()
            (mount.runs / os.fsdecode(name_of(step))).write_bytes(data)
            saves.append(time.perf_counter() - began)
            time.sleep(0.5)

        try:
            daemon = psutil.Process(mount.start().pid)
            seconds, used = time.perf_counter() - began, sum(daemon.cpu_times()[:2])
            yield ["mount", f"{seconds:.1f}", f"{used:.1f}", f"{measuring.peak_memory(mount.pid):.0f}"]
            save()
            wait_until(daemon.children)
            peak, beside = watch(daemon.children()[0].pid, save), len(saves)
            for _ in range(20):
                save()
            yield ["the mount's collector", "", "", f"{peak:.0f}"]
            yield ["a save of 16 MB beside it, median", f"{statistics.median(saves[1:beside]):.3f}", "", ""]
            peak = measuring.peak_memory(mount.pid)
            yield ["the same alone", f"{statistics.median(saves[beside:]):.3f}", "", f"{peak:.0f}"]
            mount.unmount()
        finally:
            mount.remove()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chunks", type=int, default=10_000_000)
    parser.add_argument("--pack-chunks", type=int, default=100)
    parser.add_argument("--store", help="a directory to keep the store in; it is made if it is not there")
    options = parser.parse_args()
    with contenders.scratch() as scratch:
        path, steps = options.store or str(scratch / "store"), options.chunks // STEP_CHUNKS
        if not os.path.exists(path):
            generate(path, steps, options.pack_chunks)

        def rows():
            yield from mounted_rows(path, steps)
            yield from (command_row("latest", path, "model"), command_row("du", path))
            make_garbage(path, range(0, steps, 20))
            yield command_row("gc", path, "--grace", "0s")
            yield command_row("verify", path)

        measuring.print_table([f"{options.chunks:,} chunks", "Seconds", "CPU seconds", "Peak MiB"], rows())


if __name__ == "__main__":
    main()
