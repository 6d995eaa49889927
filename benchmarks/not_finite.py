"""What the search for NaN and infinity adds to a save of 1 GB, in CPU seconds, which other programs disturb little.

python -m benchmarks.not_finite. The store is a directory, so that no network's cost makes the share look smaller.
"""

import argparse
import statistics
import time
from unittest import mock

import numpy as np

import ckptfs
from benchmarks import contenders, measuring
from ckptfs.adapters.dtypes import numpy_dtype
from ckptfs.store.data import upload
from ckptfs.writing import saver


def weights(dtype, size, tensor_size):
    rng, count = np.random.default_rng(0), tensor_size // numpy_dtype(dtype).itemsize
    numbers = (rng.standard_normal(count, np.float32) * 0.02 for _ in range(size // tensor_size))
    return {f"w{at}": values.astype(numpy_dtype(dtype)) for at, values in enumerate(numbers)}


def cpu_seconds(run, step, model):
    """Return those of a save, and those of its search. A difference between two saves would be lost in noise."""
    spent = []

    def timed(module, name):
        function = getattr(module, name)

        def call(*arguments):
            began = time.thread_time()
            result = function(*arguments)
            spent.append(time.thread_time() - began)
            return result

        return mock.patch.object(module, name, call)

    with timed(upload, "peaks_of"), timed(saver, "examined"):
        began = time.process_time()
        run.save(step, model=model)
        return time.process_time() - began, sum(spent)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1024)
    parser.add_argument("--tensor-kilobytes", type=int, default=8192)
    parser.add_argument("--repeats", type=int, default=3)
    options, rows = parser.parse_args(), []
    for dtype in ("float32", "bfloat16"):
        model, found = weights(dtype, options.megabytes << 20, options.tensor_kilobytes << 10), []
        for _ in range(options.repeats):
            with contenders.scratch() as home:
                run = ckptfs.open(home / "store", "model", cache_dir=home / "cache")
                found.append([cpu_seconds(run, step, model) for step in (1, 2)])
        for case, times in zip(("new", "unchanged"), zip(*found, strict=True), strict=True):
            save, search = map(statistics.median, zip(*times, strict=True))
            rows.append([f"{dtype}, {case}", f"{save:.2f}", f"{search:.3f}", f"{search / save:.1%}"])
    measuring.print_table(["CPU seconds", "Save", "Of which the search", "Share"], rows)


if __name__ == "__main__":
    main()
