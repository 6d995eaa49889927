"""`latest` in a directory of 300,000 files, after one more. Run as: python -m benchmarks.huge_directory"""

import argparse
import os
import statistics
import time

import numpy as np
import psutil
from msgspec.structs import replace

import ckptfs
from benchmarks import contenders, measuring
from ckptfs import control
from ckptfs.store.log.edits import Put
from ckptfs.store.log.entries import find
from ckptfs.store.store import open_store
from tests.mounting import Mount
from tests.storing import checkpoint, save

WEIGHTS = checkpoint(w=np.zeros(4, np.float32))
LAYOUTS = {  # the name of each file by its number
    "steps": "m/step-{0}.safetensors",
    "other files": "m/sample-{0}.json",
    "files of three earlier steps": "m/step-{1}/sample-{0}.json",
    "directories of steps": "m/step-{0}/model.safetensors",
}


def fill(url, cache, layout, count):
    store = open_store(url, cache_dir=cache)
    save(store, weights=WEIGHTS, other=b"{}")
    weights, other = (find(store.log.state.root, (name,)) for name in ("weights", "other"))
    names = [layout.format(number, number % 3) for number in range(count)]
    names += [step_name(layout, number) for number in range(3)]
    files = ((name, weights if name.endswith(".safetensors") else other) for name in names)
    edits = [Put(name.encode(), 0, replace(file, mtime_ns=order)) for order, (name, file) in enumerate(files)]
    store.commit(lambda _: edits)
    store.log.replay.write_snapshot(store.backend)
    store.close()


def step_name(layout, number):
    return f"m/step-{number}/model.safetensors" if layout.count("/") > 1 else f"m/step-{number}.safetensors"


def cpu_seconds(pid):
    """Of this process and another together. The number is that of the other's CPU clock in Linux."""
    return time.process_time() + time.clock_gettime(~pid << 3 | 2)


def measure(home, layout, count):
    url = str(home / "store")
    fill(url, str(home / "filler"), layout, count)
    mount, run = Mount(url, "", home).start(), ckptfs.open(url, "m", cache_dir=str(home / "api"))
    try:
        ways = {
            "link": lambda: os.readlink(mount.models / "m/latest"),
            "command": lambda: control.ask(str(mount.path), "latest", "m"),
            "api": run.latest,
        }
        daemon = psutil.Process(mount.pid)
        memory, cpu = daemon.memory_info().rss, cpu_seconds(mount.pid)
        ways["link"]()
        first = f"{cpu_seconds(mount.pid) - cpu:.1f}", f"{(daemon.memory_info().rss - memory) / 2**20:.0f}"
        run.latest()
        times = {way: [] for way in ways}
        for number in range(count, count + 30):
            path = mount.runs / (step_name(layout, number) if number % 2 else f"m/note-{number}.json")
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(WEIGHTS if number % 2 else b"{}")
            for way in "link" if number % 4 < 2 else "command", "api":
                began = cpu_seconds(mount.pid)
                ways[way]()
                times[way].append(1000 * (cpu_seconds(mount.pid) - began))
        assert ways["link"]() == str(run.latest()) == str(number)
        return [*first, *(f"{statistics.median(each):.1f} ({max(each):.0f})" for each in times.values())]
    finally:
        mount.remove()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=300_000)
    parser.add_argument("layouts", nargs="*", default=list(LAYOUTS))
    arguments, rows = parser.parse_args(), []
    for name in arguments.layouts:
        with contenders.scratch() as home:
            rows.append([name, *measure(home, LAYOUTS[name], arguments.files)])
    header = ["Files", "First time, CPU s", "MiB", "The link, ms", "`ckptfs latest`, ms", "`run.latest()`, ms"]
    measuring.print_table(header, rows)


if __name__ == "__main__":
    main()
