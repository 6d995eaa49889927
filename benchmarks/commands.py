"""How long each command takes, from the start of its process, on a MinIO that holds fine-tuned distilgpt2 states.

Run: python -m benchmarks.commands. With --imports, it also lists the packages that `ckptfs ls` spends its start on.
"""

import argparse
import re
import shutil
import statistics
import subprocess
import sys
import time
from collections import Counter

import numpy as np
from safetensors.numpy import save

from benchmarks import measuring
from benchmarks.contenders import scratch
from ckptfs.adapters.sources import BytesSource, FileSource
from ckptfs.store.store import open_store
from ckptfs.writing.saver import NewFile, Saver


def fill(store, models, steps, small):
    """Many little steps to list, and two large ones to read."""
    saver, dice = Saver(store), np.random.default_rng(0)

    def little():
        return NewFile(BytesSource(save({f"h.{n}.weight": dice.random(256, np.float32) for n in range(100)})))

    for model in range(models):
        saver.save({(f"model-{model}", f"step-{step}.safetensors"): little() for step in range(steps)})
    saver.save({("model-0", "step-0.safetensors"): little()})  # so that there is something to restore
    if small:
        saver.save({("large", f"step-{step}.safetensors"): little() for step in (1, 2)})
        return
    from benchmarks import workloads

    workloads.training_states()
    for step, number in enumerate(workloads.STEPS, 1):
        saver.save({("large", f"step-{step}.pt"): NewFile(FileSource(workloads.KEPT / f"distilgpt2-{number}.pt"))})


def run(arguments, directory, *flags):
    """The seconds that it took with an empty cache, and its standard error."""
    command = [sys.executable, *flags, "-m", "ckptfs", *arguments]
    began = time.perf_counter()
    done = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    seconds = time.perf_counter() - began
    assert done.returncode == 0, done.stderr
    for made in ("cache", "copy"):
        shutil.rmtree(directory / made, ignore_errors=True)
    return seconds, done.stderr


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=10)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--small", action="store_true", help="no 1 GB steps")
    parser.add_argument("--imports", action="store_true")
    options = parser.parse_args()
    with measuring.server() as server, scratch() as directory:
        url, external = f"s3://{server.new_bucket()}", f"s3://{server.new_bucket()}"
        store = open_store(url, server.endpoint, cache_dir=directory / "writer")
        fill(store, options.models, options.steps, options.small)
        store.close()
        commands = [
            *("--help", "ls STORE", "ls STORE model-0", "ls STORE large/2", "du STORE", "log STORE"),
            *("restore STORE runs/model-0/step-0.safetensors", "show STORE large/2", "show STORE large/2 --stats"),
            *("diff STORE large/1 large/2", "plot STORE large -o moves.png"),
            *("export STORE models/large/2/source copy", "export STORE models/large/2/source BUCKET --force"),
        ]

        def arguments(command):
            access = ["--endpoint-url", server.endpoint, "--cache-dir", "cache"] if "STORE" in command else []
            return [{"STORE": url, "BUCKET": external}.get(word, word) for word in command.split()] + access

        def seconds(command):
            return statistics.median(run(arguments(command), directory)[0] for _ in range(options.repeat))

        measuring.print_table(["Command", "Seconds"], [[f"`{each}`", f"{seconds(each):.2f}"] for each in commands])
        if options.imports:
            report, costs = run(arguments("ls STORE"), directory, "-X", "importtime")[1], Counter()
            for microseconds, package in re.findall(r"import time: +(\d+) \| +\d+ \| +(\w+)", report):
                costs[package] += int(microseconds) / 1000
            print()
            rows = [("all", costs.total()), *costs.most_common(12)]
            measuring.print_table(["Imported by `ls`", "ms"], [[name, f"{cost:.0f}"] for name, cost in rows])


if __name__ == "__main__":
    main()
