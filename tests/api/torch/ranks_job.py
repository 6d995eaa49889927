"""Forks the ranks of several jobs in turn, so that torch is imported once. Its argument is a directory."""

import itertools
import signal
import sys

import numpy as np
import pytest
import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.checkpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard

import ckptfs
from ckptfs.errors import CkptfsError
from tests.api.torch.forked_ranks import fork_ranks

DIRECTORY = sys.argv[1]


def build(kind, seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(6, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1))
    if kind == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    elif kind == "wrapper":
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    else:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        fully_shard(model[0], mesh=mesh, shard_placement_fn=lambda parameter: Shard(parameter.ndim - 1))
        fully_shard(model, mesh=mesh)
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.1 + seed)}


def train(model, optimizer):
    optimizer.zero_grad()
    model(torch.ones(2, 6)).square().sum().backward()
    optimizer.step()


def whole(model, optimizer):
    if isinstance(model, FullyShardedDataParallel):
        state = FullyShardedDataParallel.optim_state_dict(model, optimizer)["state"]
        return [*model.state_dict().values(), *(state[name]["exp_avg"] for name in model.state_dict())]
    moments = [optimizer.state[parameter]["exp_avg"] for parameter in model.parameters()]
    return [getattr(each, "full_tensor", each.detach)().detach() for each in (*model.parameters(), *moments)]


def part(rank, world):
    keys = np.arange(rank, 50, world)
    return ckptfs.Table((keys, keys[:, None] * 2.0), worker=rank, workers=world)


def by_hand(seed, rows):
    """A layer that is split among the ranks, a layer that all have, and statistics of this rank's data."""
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(6, 2), torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 1))
    model[0].weight.data = torch.eye(6)[rows : rows + 2].clone()  # each part has the same numbers
    model[1].running_mean += seed + dist.get_rank()
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def split_weights_come_back_to_their_rank(rank, open_run):
    saved, fresh = by_hand(0, 2 * rank), by_hand(1, 4)
    open_run("split").save(1, **saved)
    open_run("split").load(**fresh)
    torch.testing.assert_close(fresh["model"].state_dict(), saved["model"].state_dict(), rtol=0, atol=0)
    saved["model"](torch.rand(4, 6)).square().sum().backward()
    saved["optimizer"].step()
    open_run("split").save(2, **saved)
    open_run("split", share_loads=True).load(**fresh)
    assert all(map(torch.equal, whole(**fresh), whole(**saved)))
    replica = by_hand(0, 0)["model"]
    open_run("replicas").save(1, model=replica)
    open_run("replicas").save(2, model=torch.nn.parallel.DistributedDataParallel(replica))
    stage = fully_shard(saved["model"][0], mesh=init_device_mesh("cpu", (2, 1), mesh_dim_names=("pp", "dp"))["dp"])
    with pytest.raises(CkptfsError, match=r"'model\.\w+': groups of ranks shard different values"):
        open_run("split").save(3, model=stage)


def groups_of_a_wrapped_model_keep_their_order(run):
    def make(order, is_flat):
        options = {"device_id": torch.device("cpu"), "use_orig_params": not is_flat}
        layers = [FullyShardedDataParallel(torch.nn.Linear(2, 2), **options) for _ in order]
        model = FullyShardedDataParallel(torch.nn.Sequential(*layers), **options)
        return {"model": model, "optimizer": torch.optim.Adam([{"params": layers[at].parameters()} for at in order])}

    for is_flat in (False, True):
        run.save(1, **make([0, 1], is_flat))
        run.load(**make([0, 1], is_flat))
        with pytest.raises(CkptfsError, match=r"'1\.weight' in parameter group 0 here"):
            run.load(**make([1, 0], is_flat))


def first_job(rank, world, open_run):
    groups_of_a_wrapped_model_keep_their_order(open_run("groups"))
    split_weights_come_back_to_their_rank(rank, open_run)
    for kind in ("ddp", "fsdp", "wrapper"):
        objects, run = build(kind, 0), open_run(kind)
        own = {"seed": np.array([rank]), "position": rank}
        with pytest.raises(SystemExit), ckptfs.Checkpointer(run, **objects, own=own, table=part(rank, world)) as saver:
            for step in range(5):
                train(**objects)
                if (rank, step) == (1, 2):  # one rank's signal stops them all
                    signal.raise_signal(signal.SIGTERM)
                saver.save(step, metadata={"epoch": 1})
        assert run.steps() == [2]
        torch.save(whole(**objects), f"{DIRECTORY}/{kind}-{rank}.pt")
        run.load(own=(own := {}))
        assert (own["seed"].tolist(), own["position"]) == ([rank], rank)
    with pytest.raises(CkptfsError, match=r"cannot save 'own\.0'"):
        run.save(3, own=[object() if rank else 0])
    with pytest.raises(CkptfsError, match="only with that model"):
        run.save(3, optimizer=objects["optimizer"])
    with pytest.raises(CkptfsError, match="the key 0 is not worker 1's"):
        run.save(3, table=ckptfs.Table(([0], [[1.0]]), worker=rank, workers=world))
    for keys, rows in (([rank], [[1.0]]), ([0], [[float(rank)]])):
        with pytest.raises(CkptfsError, match="rank 1 has other entries than rank 0"):
            run.save(3, table=ckptfs.Table((keys, rows)))
    keys = np.roll(np.arange(5), rank)
    open_run("copies").save(1, table=ckptfs.Table((keys, keys[:, None] * 2.0)))
    if rank:  # as if it had looked just before the step was stored
        run.latest = lambda: None
    with ckptfs.Checkpointer(run, own={}) as saver:
        assert saver.next_step == 3
    with pytest.raises(CkptfsError, match="different steps"):
        run.save(3 + rank, own=[0])


def second_job(rank, world, open_run):
    model = by_hand(1, 4)["model"]
    with pytest.raises(CkptfsError, match=r"'model\.0\.weight' differs among the 2 ranks"):
        open_run("split").load(1, model=model)
    for step in (1, 2):
        open_run("replicas").load(step, model=model)
        assert torch.equal(model[0].weight, torch.eye(6)[:2]) and model[1].running_mean.tolist() == [0, 0]
    pairs = ("fsdp", "fsdp"), ("ddp", "fsdp"), ("wrapper", "fsdp"), ("fsdp", "wrapper"), ("fsdp", "ddp")
    for shares, (kind, source) in itertools.product((False, True), pairs):
        objects, table = build(kind, 1), ckptfs.Table(worker=rank, workers=world)
        open_run(source, share_loads=shares).load(**objects, table=table)
        assert all(map(torch.equal, whole(**objects), torch.load(f"{DIRECTORY}/{source}-0.pt")))
        assert objects["optimizer"].param_groups[0]["lr"] == 0.1
        assert all(map(np.array_equal, table.columns["rows"], part(rank, world).columns["rows"]))
        train(**objects)
    open_run("again").save(1, **objects)
    assert open_run("again").steps() == [1]
    torch.save(whole(**objects), f"{DIRECTORY}/again-{rank}.pt")


def rollback_job(rank, world, open_run):
    run, state = open_run("back"), {"w": torch.zeros(2)}

    def job(last, load=None, **options):
        with ckptfs.Checkpointer(run, state=state, every_steps=1, **options) as checkpoints:
            first = checkpoints.next_step if load is None else run.load(load, state=state) + 1
            for step in range(first, last + 1):
                state["w"] += 1
                checkpoints.save(step, force=True)
        return first

    job(4)
    with pytest.raises(CkptfsError, match="has no step '9'"):
        job(9, resume_from=9)
    assert (job(3, resume_from=1), job(4, resume_from=1), job(3, load=2)) == (2, 4, 3)
    lines = [open_run(f"back{end}").steps() for end in ("", ".rewound-1", ".rewound-2")]
    assert lines == [[0, 1, 2, 3], [2, 3, 4], [3, 4]]


def main(rank, world, job):
    dist.init_process_group("gloo", f"file://{DIRECTORY}/{job.__name__}", rank=rank, world_size=world)
    options = {"cache_dir": f"{DIRECTORY}/cache-{world}-{rank}"}
    job(rank, world, lambda name, **more: ckptfs.open(f"{DIRECTORY}/store", name, **options, **more))
    dist.barrier()


if __name__ == "__main__":
    for job, world in ((first_job, 2), (second_job, 3), (rollback_job, 2)):
        assert fork_ranks(world, main, job) == [0] * world
