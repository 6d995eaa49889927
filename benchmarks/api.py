"""The Python API beside s3torchconnector on a local MinIO, and the stall of a Checkpointer beside torch's own saves.

python -m benchmarks.api. The work is a training state of 1 GB; `--fraction 0.1` takes a tenth of its tensors.
"""

import argparse
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed.checkpoint as dcp

import ckptfs
from benchmarks import contenders, measuring
from benchmarks.workloads import training_states
from ckptfs.store.backends.connecting import connect
from ckptfs.store.log.chunk_index import PACKS

TOUCH = 4 << 30
SAVE, LOAD, STALL = "save, until stored", "cold load", "training is stalled"
SENDING = "only sending a save's packs"


def tensors(state, fraction, device):
    """The weights and the optimizer's moments, as flat dicts. Tied weights stay tied."""
    moments = {f"{at}.{key}": it for at, own in state["optimizer"]["state"].items() for key, it in own.items()}
    moved = {}
    return {
        name: {key: moved.setdefault(it.data_ptr(), it.to(device)) for key, it in list(group.items())[start:]}
        for name, group in (("model", state["model"]), ("optimizer", moments))
        for start in [round(len(group) * (1 - fraction))]
    }


def blank(state):
    made = {}
    return {
        name: {key: made.setdefault(it.data_ptr(), torch.zeros_like(it)) for key, it in group.items()}
        for name, group in state.items()
    }


def check(loaded, state):
    assert all(loaded[name][key].equal(it) for name, group in state.items() for key, it in group.items())


def open_run(server, bucket, home):
    return ckptfs.open(f"s3://{bucket}", "model", endpoint_url=server.endpoint, cache_dir=home)


def time_ckptfs(server, bucket, first, second, timings, label=""):
    with contenders.scratch() as home:
        run = open_run(server, bucket, home)
        run.save(0, **first)
        with timings.of(label + SAVE, "ckptfs", TOUCH):
            run.save(1, **second)
    live = blank(second)
    with contenders.scratch() as home, timings.of(label + LOAD, "ckptfs", TOUCH):
        open_run(server, bucket, home).load(1, **live)
    check(live, second)


def time_connector(server, bucket, first, second, timings, label=""):
    with contenders.s3torchconnector(server, bucket) as machine:
        machine.save(first, "step-0.pt")
        with timings.of(label + SAVE, "s3torchconnector", TOUCH):
            machine.save(second, "step-1.pt")
    live = blank(second)
    with timings.of(label + LOAD, "s3torchconnector", TOUCH), contenders.s3torchconnector(server, bucket) as machine:
        for name, group in machine.load("step-1.pt").items():
            for key, tensor in group.items():
                live[name][key].copy_(tensor)  # as load_state_dict does
    check(live, second)


def time_packs(server, bucket, first, second, timings):
    """What no client can beat that stores as many bytes: the packs of a save, ready in memory, sent as they are."""
    with contenders.scratch() as home:
        open_run(server, bucket, home).save(1, **second)
    backend = connect(f"s3://{bucket}", server.endpoint)
    packs = [backend.get(listed.key) for listed in backend.list(PACKS)]
    with ThreadPoolExecutor(8) as pool, timings.of(SENDING, "ckptfs", TOUCH):
        list(pool.map(lambda number: backend.put(f"copies/{number}", [packs[number]]), range(len(packs))))


def time_stalls(server, bucket, first, second, timings):
    """The first save of each warms it up. torch's go to the local disk."""
    with contenders.scratch() as home:
        with ckptfs.Checkpointer(open_run(server, bucket, home), **second) as checkpoints:
            checkpoints.save(0, force=True)
            checkpoints.wait()
            with timings.of(STALL, "ckptfs", TOUCH):
                checkpoints.save(1, force=True)
        torch.save(first, home / "step.pt")
        (home / "step.pt").unlink()
        with timings.of(STALL, "torch.save", TOUCH):
            torch.save(second, home / "step.pt")
        (home / "step.pt").unlink()
        dcp.async_save(first, checkpoint_id=home / "0").result()
        with timings.of(STALL, "async_save", TOUCH):
            upload = dcp.async_save(second, checkpoint_id=home / "1")
        upload.result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fraction", type=float, default=1.0)
    parser.add_argument("--device", default="cpu", help="where the tensors are, such as cuda")
    parser.add_argument("--repeat", type=int, default=2)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    first, second = (tensors(state, options.fraction, options.device) for state in training_states())
    distinct = {tensor.data_ptr(): tensor.nbytes for group in second.values() for tensor in group.values()}
    print(f"{sum(distinct.values()) / 1e6:.0f} MB on {options.device}\n")
    timings = measuring.Timings()
    with measuring.server() as server:
        for measure in (time_ckptfs, time_connector, time_packs, time_stalls) * options.repeat:
            bucket = server.new_bucket()
            measure(server, bucket, first, second, timings)
            server.empty(bucket)
    timings.report()


if __name__ == "__main__":
    main()
