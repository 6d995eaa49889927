"""What the benchmarks share: a server, a stopwatch, and a table."""

import gc
import os
import statistics
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from benchmarks.contenders import scratch
from tests.servers import minio_server, use_test_credentials


@contextmanager
def server():
    use_test_credentials()
    with scratch() as directory, minio_server(directory) as running:
        yield running


def peak_memory(pid):
    """In MiB."""
    line = next(line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) / 1024


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


class Timings:
    def __init__(self):
        self._seconds = defaultdict(lambda: defaultdict(list))

    @contextmanager
    def of(self, row, contender, touch=1 << 30):
        gc.collect()
        os.sync()  # nobody pays for the dirty pages of the one before
        # A virtual machine gives free memory back to its host, and touching it again costs whoever comes first.
        np.ones(touch, np.uint8)
        began = time.perf_counter()
        yield
        self.add(row, contender, time.perf_counter() - began)

    def add(self, row, contender, seconds):
        self._seconds[row][contender].append(seconds)

    def report(self):
        """Print the medians, and return the fastest peer's over ours for each row."""
        names = list(dict.fromkeys(name for row in self._seconds.values() for name in row))
        rows, ratios = [], {}
        for row, times in self._seconds.items():
            medians = {name: statistics.median(values) for name, values in times.items()}
            peers = [value for name, value in medians.items() if name != "ckptfs"]
            if peers and "ckptfs" in medians:
                ratios[row] = min(peers) / medians["ckptfs"]
            cells = [f"{medians[name]:.2f}" if name in medians else "" for name in names]
            rows.append([row, *cells, f"{ratios[row]:.2f}x" if row in ratios else ""])
        print_table(["Seconds", *names, "Fastest peer / ckptfs"], rows)
        return ratios
