"""Many writers on one store. Run as: python -m benchmarks.cluster [--simulated 1024] [--mounts 32]

The simulated store runs the real commit code in one process, with its clocks slowed so that the cores are no limit.
"""

import argparse
import os
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.mounting import Mount
from tests.proxy import Proxy, serving
from tests.servers import minio_server, use_test_credentials
from tests.store.log.simulation import Bucket, machine, save_at_once, save_shard, slowed
from tests.store.log.test_group_commit import writing

LATENCY, FAR = 0.025, 0.2


def simulated(count, directory):
    bucket = Bucket()
    with slowed(max(count // 32, 8)):
        requests, seconds = save_at_once(bucket, directory, count, LATENCY)
    print(
        f"{count} simulated writers: {requests.total() / count:.1f} requests each, {requests['PUT snapshots']} "
        f"snapshots, the last stored after {seconds:.2f} s ({seconds / LATENCY:.0f} round trips)"
    )


def distant(rivals, pause, directory):
    bucket, trips = Bucket(), []
    save_shard(far := machine(bucket, directory), "first", b"first")
    far.backend.latency = FAR
    with writing([machine(bucket, directory, latency=LATENCY) for _ in range(rivals)], pause):
        for number in range(5):
            time.sleep(1.5)
            began = time.monotonic()
            save_shard(far, f"m/{number}", b"%d" % number)
            trips.append((time.monotonic() - began) / FAR)
    print(f"A distant writer beside {rivals}: {min(trips):.1f} to {max(trips):.1f} of its round trips")


def mounted(count, directory):
    """Real mounts, on MinIO behind a proxy that adds the latency and counts."""
    with minio_server(directory / "minio") as server, serving(Proxy(server.port)) as proxy:
        url, barrier = f"s3://{server.new_bucket()}", threading.Barrier(count)
        mounts = [Mount(url, proxy.endpoint, directory / str(rank)) for rank in range(count + 1)]

        def save(rank):
            barrier.wait()
            os.makedirs(mounts[rank].runs / "m/step-1", exist_ok=True)
            (mounts[rank].runs / f"m/step-1/shard-{rank}").write_bytes(os.urandom(1000))

        try:
            (mounts[-1].start().runs / "m").mkdir()
            with ThreadPoolExecutor(2) as pool:
                list(pool.map(Mount.start, mounts[:-1]))
            time.sleep(3)
            proxy.latency, proxy.requests, began = LATENCY, [], time.monotonic()
            with ThreadPoolExecutor(count) as pool:
                list(pool.map(save, range(count)))
            seconds, kinds = time.monotonic() - began, Counter(request.kind for request in proxy.requests)
        finally:
            for mount in mounts:
                mount.remove()
    print(f"{count} mounts: {kinds.total() / count:.1f} requests each, the last stored after {seconds:.2f} s")
    print("  " + ", ".join(f"{kind} {number / count:.1f}" for kind, number in kinds.most_common()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulated", type=int, nargs="*", default=[8, 128, 1024])
    parser.add_argument("--mounts", type=int, nargs="*", default=[8, 32])
    parser.add_argument("--rivals", type=int, nargs="*", default=[1, 24])
    options = parser.parse_args()
    use_test_credentials()
    for work, counts in ((simulated, options.simulated), (mounted, options.mounts)):
        for count in counts:
            with tempfile.TemporaryDirectory() as directory:
                work(count, Path(directory))
    for rivals in options.rivals:
        with tempfile.TemporaryDirectory() as directory:
            distant(rivals, 0 if rivals == 1 else 1, directory)


if __name__ == "__main__":
    main()
