"""torch.save and torch.load through ckptfs, s3fs, rclone and s3torchconnector, on one MinIO in one run.

Run as root: python -m benchmarks.peers. It moves into a network namespace of its own, where it limits loopback to
1 Gbit/s for the slow rows.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager

from benchmarks import contenders, measuring
from benchmarks.workloads import training_states, workloads

SLOW, FAST = "1 Gbit/s", "loopback"
MEASURES = {
    (SLOW, "training state"): ("save, until stored", "cold load"),
    (SLOW, "bf16"): ("save, until stored", "cold load of the first step", "load, step before in the cache"),
    (SLOW, "frozen"): ("save, until stored", "load, step before in the cache"),
    (FAST, "training state"): ("save, until stored", "cold load", "second load", "blocked, with write-back"),
}


@contextmanager
def limited(link):
    """Only what is timed has to go over the slow link."""
    if link == SLOW:
        subprocess.run("tc qdisc add dev lo root tbf rate 1gbit burst 1mb latency 50ms", shell=True, check=True)
    yield
    if link == SLOW:
        subprocess.run("tc qdisc del dev lo root", shell=True, check=True)


def run_once(server, contender, link, work, steps, timings, sizes):
    name, measures, bucket = contender.__name__, MEASURES[link, work], server.new_bucket()
    touch = (4 if link == FAST else 1) << 30

    def load(machine, step, measure):
        with limited(link), timings.of(f"{link}, {work}: {measure}", name, touch):
            loaded = machine.load(f"step-{step}.pt")
        expected, loaded = steps[step].get("model", steps[step]), loaded.get("model", loaded)
        assert all(loaded[key].equal(value) for key, value in expected.items())

    with contender(server, bucket) as machine:
        machine.save(steps[0], "step-0.pt")
        machine.wait_until_stored()
        with limited(link), timings.of(f"{link}, {work}: save, until stored", name, touch):
            began = time.perf_counter()
            machine.save(steps[1], "step-1.pt")
            blocked = time.perf_counter() - began
            machine.wait_until_stored()
        sizes[work, name] = server.stored_bytes(bucket)
    with contender(server, bucket) as machine:
        if "cold load" in measures:
            load(machine, 1, "cold load")
        elif "cold load of the first step" in measures:
            load(machine, 0, "cold load of the first step")
        else:
            machine.load("step-0.pt")
        for measure in measures:
            if measure.startswith(("second", "load")):
                load(machine, 1, measure)
    if "blocked, with write-back" in measures:
        row = f"{link}, {work}: blocked, with write-back"
        if contender is contenders.ckptfs:
            with contenders.write_back(server, server.new_bucket()) as machine:
                machine.save(steps[0], "step-0.pt")
                machine.wait_until_stored()
                with timings.of(row, name, touch):
                    machine.save(steps[1], "step-1.pt")
        else:
            timings.add(row, name, blocked)
    server.empty(bucket)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--link", choices=["loopback", "1gbit"], help="only these rows")
    parser.add_argument("--work", help="only this work")
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help="no peers")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.isolated:
        training_states()  # may download the model
        os.execvp("unshare", ["unshare", "--net", sys.executable, "-m", __spec__.name, "--isolated", *sys.argv[1:]])
    assert subprocess.check_output(["ip", "-o", "route"]) == b"", "not in a network namespace of its own"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    works, timings, sizes = workloads(), measuring.Timings(), {}
    chosen = contenders.CONTENDERS[: 1 if options.alone else None]
    with measuring.server() as server:
        for link in {"loopback": [FAST], "1gbit": [SLOW], None: [FAST, SLOW]}[options.link]:
            for work in [work for on, work in MEASURES if on == link and options.work in (None, work)]:
                for contender in chosen * options.repeat:
                    run_once(server, contender, link, work, works[work], timings, sizes)
    if ratios := timings.report():
        print(f"\nGeometric mean: {statistics.geometric_mean(ratios.values()):.2f}x\n")
    names = [contender.__name__ for contender in chosen]
    rows = [[w, *(f"{sizes[w, name] / 1e6:.0f}" for name in names)] for w in works if (w, "ckptfs") in sizes]
    measuring.print_table(["MB stored for both steps", *names], rows)


if __name__ == "__main__":
    main()
