"""`ckptfs sync`: how soon an upload starts, what an idle daemon costs, and `--once` beside `rclone copy`.

Run: python -m benchmarks.sync
"""

import argparse
import statistics
import subprocess
import time

import psutil
import torch

from benchmarks import contenders, measuring
from benchmarks.workloads import workloads
from ckptfs.daemon.push.watching import RESCAN_SHARE
from tests.mounting import ckptfs
from tests.proxy import Proxy, serving
from tests.servers import wait_until
from tests.syncing import sync_daemon, write


def start_delays(server, saves):
    """From the return of torch.save to the daemon's first pack, in seconds."""
    with contenders.scratch() as home, serving(Proxy(server.port)) as proxy:
        job, arrivals, delays = home / "job", [], []
        job.mkdir()
        proxy.fault = lambda request: arrivals.append(time.monotonic()) if request.kind == "PUT packs" else None
        store = f"s3://{server.new_bucket()}"
        with sync_daemon(home / "daemon", job, store, "--model=m", "--endpoint-url", proxy.endpoint) as daemon:
            for step in range(saves):
                arrivals.clear()
                torch.save({"w": torch.rand(16 << 20)}, job / f"step-{step}.pt")
                closed = time.monotonic()
                wait_until(lambda step=step: f"stored m/{step}:" in daemon.log)
                delays.append(arrivals[0] - closed)
    return delays


def idle_cost(server, files, seconds):
    """The share of a core and the MiB of a daemon that has nothing to do."""
    with contenders.scratch() as home:
        job = home / "job"
        write(job, {f"samples/{index // 500}/{index}.json": b"%d" % index for index in range(files)})
        arguments = (job, f"s3://{server.new_bucket()}", "--model=m", "--endpoint-url", server.endpoint)
        ckptfs("sync", *arguments, "--once", "--cache-dir", home / "daemon/cache", timeout=600)
        with sync_daemon(home / "daemon", *arguments) as daemon:
            torch.save({"w": torch.ones(1)}, job / "step-1.pt")  # stored once the daemon has caught up
            wait_until(lambda: "stored m/1:" in daemon.log, 120)
            time.sleep(5)  # it has work left from its start and that save
            process = psutil.Process(daemon.process.pid)
            before = sum(process.cpu_times()[:2])
            time.sleep(seconds)
            return (sum(process.cpu_times()[:2]) - before) / seconds, measuring.peak_memory(process.pid)


def copy_series(server, name, steps, repeat, timings):
    """The MB that each contender stores."""
    sizes = {}
    with contenders.scratch() as job:
        for step, state in enumerate(steps):
            torch.save(state, job / f"step-{step}.pt")
        for contender in ("ckptfs", "rclone") * repeat:
            bucket = server.new_bucket()
            with contenders.scratch() as cache:
                for row in (name, f"{name}, again with no change"):
                    with timings.of(row, contender):
                        if contender == "ckptfs":
                            options = ("--endpoint-url", server.endpoint, "--cache-dir", cache)
                            ckptfs("sync", job, f"s3://{bucket}", "--model=m", "--once", *options)
                        else:
                            remote = contenders.rclone_remote(server, bucket)
                            subprocess.run([*contenders.RCLONE, "copy", job, remote], check=True)
            sizes[contender] = f"{server.stored_bytes(bucket) / 1e6:.0f}"
            server.empty(bucket)
    return [name, sizes["ckptfs"], sizes["rclone"]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["start", "idle", "copy"])
    parser.add_argument("--files", type=int, default=100_000)
    parser.add_argument("--idle", type=float, default=30, help="seconds")
    parser.add_argument("--work", help="only this series")
    parser.add_argument("--repeat", type=int, default=1)
    options = parser.parse_args()
    with measuring.server() as server:
        if options.only in (None, "start"):
            delays = start_delays(server, 5)
            print(f"From close to upload: median {statistics.median(delays):.2f} s, at most {max(delays):.2f} s\n")
        if options.only in (None, "idle"):
            share, memory = idle_cost(server, options.files, options.idle)
            print(f"Idle over {options.files:,} files: {share:.2%} of a core, {memory:.0f} MiB at most")
            print(f"Full scans, which so short a time may miss, add up to {RESCAN_SHARE:.1%}\n")
        if options.only in (None, "copy"):
            timings = measuring.Timings()
            series = {name: steps for name, steps in workloads().items() if options.work in (None, name)}
            sizes = [copy_series(server, name, steps, options.repeat, timings) for name, steps in series.items()]
            timings.report()
            print()
            measuring.print_table(["MB stored", "ckptfs", "rclone"], sizes)


if __name__ == "__main__":
    main()
