"""Jobs that count what their ranks commit and fetch, and that lose ranks. Its argument is a directory."""

import os
import signal
import sys
import time
from unittest import mock

import pytest
import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.checkpoint

import ckptfs
from ckptfs.api.torch import messages, shared_load
from ckptfs.errors import CkptfsError, Unavailable
from ckptfs.store.collector import collect
from ckptfs.writing import joint_commit
from tests.api.torch.forked_ranks import fork_ranks

DIRECTORY = sys.argv[1]


def open_run(model, store="store", cache="cache", **options):
    return ckptfs.open(f"{DIRECTORY}/{store}", model, cache_dir=f"{DIRECTORY}/{cache}-{os.getpid()}", **options)


def store_of(run):
    return run.connection.saver.store


def noise(seed, size=100_000):
    return torch.rand(size, generator=torch.Generator().manual_seed(seed))


def one_commit_a_step(rank, run):
    state = {"own": noise(rank)}
    run.save(0, state=state)
    before = store_of(run).log.refresh().number
    run.save(1, state=state)
    assert store_of(run).log.refresh().number == before + 1
    with mock.patch("ckptfs.api.checkpointer.Upkeep.collect"), ckptfs.Checkpointer(run, state=state) as checkpoints:
        for step in (2, 3, 4):
            state["own"] += 1
            checkpoints.save(step, force=step == 2 or rank == 1)
    assert store_of(run).log.refresh().number == before + 4
    assert torch.equal(run.read("state", 3)["own"], noise(rank) + 1 + 1)


def a_collection_before_the_commit_loses_nothing(rank, is_delta):
    """Only rank 1 relies on the step before, and no rank but the first sees the collector."""
    run = open_run("m", f"collected-{is_delta}")
    weight, store, commit = noise(rank).bfloat16(), store_of(run), joint_commit.commit
    run.save(1, state={"w": weight})
    if rank != 1:
        weight = noise(10 + rank).bfloat16()
    elif is_delta:
        weight[::1000] = 0

    def collect_first(store, build, scope, uploads):
        if run.steps():
            assert is_delta == any(chunk.base for pack in uploads[0].packs for chunk in pack.chunks)
            run.remove(1)
            assert collect(store, grace=0).freed_bytes
            uploads[0].packs, uploads[0]._added = [], set()  # so that only what the ranks rely on can make it stale
        commit(store, build, scope, uploads)

    with mock.patch.object(joint_commit, "commit", collect_first):
        run.save(2, state={"w": weight})
    assert torch.equal(open_run("m", f"collected-{is_delta}", f"cold-{is_delta}").read("state", 2)["w"], weight)
    assert not store.log.refresh().holds


def an_error_reaches_all(rank, world, run):
    for failing in (0, world - 1):
        put = store_of(run).backend.put
        broken = mock.Mock(side_effect=OSError("no link")) if rank == failing else put
        state = {"own": noise(50 + rank)}
        with mock.patch.object(store_of(run).backend, "put", broken):
            with pytest.raises((CkptfsError, OSError), match="no link"):
                run.save(9, state=state)
            with pytest.raises((CkptfsError, OSError), match="no link"), ckptfs.Checkpointer(run, state={}) as saver:
                saver.objects["state"].update(state)
                saver.save(9, force=True)
    with pytest.raises(CkptfsError, match="different stores"):
        open_run("m", f"local-{rank}").save(1, state=state)
    assert 9 not in run.steps() and not open_run("m", "local-0").steps()


def saving_job(rank, world):
    run = open_run("counted")
    one_commit_a_step(rank, run)
    an_error_reaches_all(rank, world, run)
    for is_delta in (False, True):
        a_collection_before_the_commit_loses_nothing(rank, is_delta)


def trained(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8)))
    model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    return {"model": model, "optimizer": optimizer, "own": {"w": noise(seed + dist.get_rank(), 500)}}


def assert_same(ours, theirs):
    for name in ours:
        pair = (getattr(it[name], "state_dict", it[name].copy if name == "own" else None)() for it in (ours, theirs))
        torch.testing.assert_close(*(it.get("state", it) for it in pair), rtol=0, atol=0)


def resuming_job(rank, world):
    shared_load._BATCH = 1 << 19
    saved = trained(0)
    open_run("m", "resumed").save(1, **saved)

    def fetched(name, load, **options):
        run, fresh = open_run("m", "resumed", name, **options), trained(1)
        load(run, fresh)
        assert_same(fresh, saved)
        dist.all_reduce(total := torch.tensor(store_of(run).fetched_bytes))
        return int(total) / sum(store_of(run).log.index.pack_sizes().values())

    def resume(run, fresh):
        with ckptfs.Checkpointer(run, **fresh) as checkpoints:
            assert checkpoints.next_step == 2

    def load(run, fresh):
        run.load(**fresh)

    ratios = fetched("resume", resume), fetched("shared", load, share_loads=True), fetched("alone", load)
    assert 0.9 < ratios[0] <= 1.2 and 0.9 < ratios[1] <= 1.2 and ratios[2] > 0.9 * world, ratios
    if not rank:
        print("checkpoints fetched:", ratios)
    broadcast = dist.broadcast

    def garble(tensor, sender):
        broadcast(tensor, sender)
        tensor[7] += rank != sender

    with mock.patch.object(shared_load.dist, "broadcast", garble):
        assert fetched("garbled", load, share_loads=True) > 1.2
    for failing in (0, 5):
        run, fresh = open_run("m", "resumed", f"failing-{failing}", share_loads=True), trained(1)
        outage = mock.Mock(side_effect=Unavailable("no link")) if rank == failing else shared_load.UncachedChunks.get
        with mock.patch.object(shared_load.UncachedChunks, "get", outage), pytest.raises(CkptfsError, match="no link"):
            run.load(**fresh)
    with pytest.raises(CkptfsError, match="has no 'absent'"):
        run.load(**({"absent": {}} if rank == 3 else fresh))
    run.load(**({"model": fresh["model"]} if rank else fresh))  # ranks need not want the same
    assert_same({"model": fresh["model"]}, saved)


def job_without_gloo(rank, world):
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    with pytest.raises(RuntimeError):
        dist.all_reduce(torch.zeros(1))
    with pytest.raises(RuntimeError):
        dist.new_group(backend="gloo")
    run = open_run("m", "without", deadline=4)
    one_commit_a_step(rank, run)
    messages._job_store.cache_clear()  # as after a restart, with the keys of the job before still there
    with run.join() as team:
        assert team.main.ask(bytes([rank]) * (9 << 20), b"".join)[:: 9 << 20] == bytes(range(world))
    slow = mock.patch.object(store_of(run).backend, "put", wraps=store_of(run).backend.put)
    with slow as put:  # longer than the deadline, but alive
        put.side_effect = lambda *_: time.sleep(4.5 * (rank == 1 and put.call_count == 1)) or mock.DEFAULT
        run.save(5, state={"own": noise(20 + rank)})
    if rank == 1:
        store_of(run).backend.put = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(CkptfsError, match="rank 1 has stopped"), ckptfs.Checkpointer(run, state={}) as checkpoints:
        checkpoints.objects["state"]["own"] = noise(30 + rank)
        checkpoints.save(6, force=True)
    assert run.latest() == 5


def job_that_loses_its_first_rank(rank, world):
    run = open_run("m", "headless", deadline=2)
    with mock.patch.object(joint_commit, "commit", lambda *_: os.kill(os.getpid(), signal.SIGKILL)):
        with pytest.raises(messages.RankLost, match="rank 0"):
            run.save(1, state={"own": noise(rank)})
        assert not run.steps()


def main(rank, world, job, backend):
    store = dist.FileStore(f"{DIRECTORY}/{job.__name__}", world)
    if job is job_without_gloo:  # the kind of store that real jobs have
        if not rank:
            server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
            store.set("port", str(server.port))
        store = dist.TCPStore("127.0.0.1", int(store.get("port")))
    dist.init_process_group(backend, store=store, rank=rank, world_size=world)
    job(rank, world)
    if job in (saving_job, resuming_job):
        dist.barrier()


if __name__ == "__main__":
    torch.set_num_threads(1)
    assert fork_ranks(3, main, saving_job, "gloo") == [0] * 3
    assert fork_ranks(8, main, resuming_job, "gloo") == [0] * 8
    # Like NCCL's, this group takes no tensor on the CPU.
    assert fork_ranks(3, main, job_without_gloo, "cuda:gloo") == [0, -signal.SIGKILL, 0]
    assert fork_ranks(2, main, job_that_loses_its_first_rank, "gloo") == [-signal.SIGKILL, 0]
