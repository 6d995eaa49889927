"""Many writers on one log: what they cost, that none starves, and that a proposal is committed once or not at all."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest
from msgspec.structs import replace

from ckptfs.errors import Unavailable
from ckptfs.store.collector import collect
from ckptfs.store.log import commit_log, proposals, records
from ckptfs.store.log.edits import MakeDirectory, Move, Put, Remove, SetAttributes
from ckptfs.store.log.entries import Content, File, Symlink, find
from ckptfs.store.log.proposals import PROPOSALS, Proposal
from ckptfs.store.log.replay import LOG
from ckptfs.store.log.state import Commit
from ckptfs.store.verification import verify
from ckptfs.writing.transaction import commit
from tests.store.log.simulation import Bucket, machine, save_at_once, save_shard, slowed
from tests.storing import SOAK, read_all, save


def changes(bucket):
    commits = [records.unseal(data, Commit) for key, (data, _) in sorted(bucket.objects.items()) if key.startswith(LOG)]
    return [part for each in commits for part in (each, *each.parts)]


@pytest.mark.parametrize("count", [8, 128])
def test_writers_that_save_at_once_make_a_few_requests_each_and_one_snapshot(tmp_path, monkeypatch, count):
    monkeypatch.setattr(commit_log, "SNAPSHOT_EVERY", 3)
    bucket = Bucket()
    with slowed(1 + count // 32):
        requests, _ = save_at_once(bucket, tmp_path, count, latency=0.025)
    commits = sum(key.startswith(LOG) for key in bucket.objects)
    assert requests.total() <= 25 * count
    assert requests["PUT snapshots"] <= commits // 3 < count // 3
    assert len(read_all(machine(bucket, tmp_path))) == len(changes(bucket)) == count + 1
    assert not any(key.startswith(PROPOSALS) for key in bucket.objects)


def test_writers_on_minio_share_commits(connect, proxy):
    save(connect(endpoint=proxy.endpoint), first=b"first")
    stores, proxy.latency = [connect(endpoint=proxy.endpoint) for _ in range(16)], 0.05
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda rank: save(stores[rank], **{f"shard-{rank}": b"%d" % rank}), range(16)))
    reader = connect()
    assert read_all(reader) == {"first": b"first", **{f"shard-{rank}": b"%d" % rank for rank in range(16)}}
    assert reader.log.state.number < 17
    assert verify(reader).metadata == []


@contextmanager
def writing(stores, pause=0.0):
    done = threading.Event()

    def keep_writing(rank):
        while not done.is_set():
            save_shard(stores[rank], f"logs/{rank}", b"%d" % time.monotonic_ns())
            time.sleep(pause)

    with ThreadPoolExecutor(len(stores)) as pool:
        running = [pool.submit(keep_writing, rank) for rank in range(len(stores))]
        try:
            yield
        finally:
            done.set()
    assert [each.result() for each in running]


@pytest.mark.parametrize(("rivals", "pause"), [(1, 0), (24, 1)])
def test_a_distant_writer_does_not_starve(tmp_path, rivals, pause):
    bucket = Bucket()
    save_shard(machine(bucket, tmp_path), "first", b"first")
    far, tried = machine(bucket, tmp_path, latency=0.2), []
    far.backend.around = lambda method, key, is_done: tried.append(key) if method == "PUT" and is_done else None
    with writing([machine(bucket, tmp_path, latency=0.025) for _ in range(rivals)], pause):
        time.sleep(0.5)
        save_shard(far, "m/far", b"far")
    assert sum(key.startswith((LOG, PROPOSALS)) for key in tried) <= 4
    assert read_all(machine(bucket, tmp_path))["m/far"] == b"far"


def test_a_change_that_cannot_be_proposed_gives_up_at_the_deadline(tmp_path):
    bucket = Bucket()
    other, slow = machine(bucket, tmp_path), machine(bucket, tmp_path, deadline=0.3)
    save_shard(other, "first", b"first")

    def overtake(method, key, is_done):
        if method == "PUT" and key.startswith(LOG) and not is_done:
            save_shard(other, "other", b"other")

    slow.backend.around = overtake
    with pytest.raises(Unavailable, match="other writers"):
        slow.configure("grace", 5.0)


def file(name, format=""):
    return File(Content(name, 0, format), 0o644, 0)


PUT, PRUNE = Put(b"m/2/shard", 0, file(b"new")), Remove(b"m/1", 0)


@pytest.mark.parametrize(
    ("edit", "scope", "meanwhile", "stands"),
    [
        (PUT, (), Commit(edits=(Put(b"m/2/other", 0, file(b"other")),)), True),
        (PUT, (), Commit(edits=(Put(b"m/2/shard", 0, file(b"other")),)), False),
        (PUT, (), Commit(edits=(Put(b"m/2", 0, Symlink(b"1", 0)),)), False),
        (PUT, (), Commit(raise_epoch=True), False),
        (PUT, (), Commit(dropped_packs=("0-0",)), False),
        (PUT, (), Commit(damaged=frozenset()), False),
        (MakeDirectory(b"m/2", 0), (), Commit(edits=(PUT,)), True),
        (SetAttributes(b"m", 0, 0o700), (), Commit(edits=(PUT,)), True),
        (Move(b"m/1", 0, b"m/2"), (), Commit(edits=(PUT,)), False),
        (PRUNE, (), Commit(edits=(SetAttributes(b"m/1/w", 0, pinned=True),)), False),
        (PRUNE, (b"m",), Commit(edits=(Put(b"m/log", 0, file(b"log")),)), True),
        (PRUNE, (b"m",), Commit(edits=(Remove(b"m/3", 0),)), False),
    ],
)
def test_a_proposal_is_void_once_what_it_relied_on_has_changed(tmp_path, edit, scope, meanwhile, stands):
    store = machine(Bucket(), tmp_path)
    base = store.commit(lambda _: [Put(b"m/%d/w" % step, 0, file(b"%d" % step, "torch")) for step in (1, 3)])
    proposal = Proposal(Commit(base.number + 1, 0, b"writer", 1, edits=(edit,), parent=base.digest), 100.0, scope)
    assert proposals.stands(proposal, store.log.replay, base, 99.0)
    assert not proposals.stands(proposal, store.log.replay, base, 101.0)
    state = store.append(lambda _: replace(meanwhile, sequence=1))
    assert proposals.stands(proposal, store.log.replay, state, 99.0) == stands


@pytest.mark.parametrize("seed", range(6 * SOAK))
def test_with_pauses_lost_replies_and_crashes_at_every_step_each_change_counts_once(tmp_path, monkeypatch, seed):
    """Each writer adds one to a shared counter and to its own, and saves files, beside a collector."""
    monkeypatch.setattr(commit_log, "SNAPSHOT_EVERY", 9)
    monkeypatch.setattr(commit_log, "_MIN_LEASE", 0.05)
    bucket, done = Bucket(), threading.Event()
    save_shard(machine(bucket, tmp_path), "first", b"first")

    def unreliable(rng):
        store, dead = machine(bucket, tmp_path, latency=0.001), threading.Event()

        def around(method, key, is_done):
            chance = rng.random()
            if dead.is_set() or chance < 0.004:
                dead.set()
                raise Unavailable("this machine has crashed")
            time.sleep(0.03 if chance > 0.97 else 0)
            return "lost reply" if chance < 0.05 else None

        store.backend.around = around
        return store

    def add_one(name):
        def build(transaction):
            before = find(transaction.root, (name,))
            transaction.put((name,), Symlink(b"%d" % (int(before.target) + 1 if before else 1), 0))

        return build

    def write(rank):
        rng, store, counts, files = random.Random(f"{seed} {rank}"), None, [], {}
        for turn in range(12):
            name, store = rng.choice(["shared", f"own-{rank}", None]), store or unreliable(rng)
            try:
                if name:
                    commit(store, add_one(name))
                else:
                    save_shard(store, f"file-{rank}-{turn}", data := b"%d" % rng.randrange(3) * 50)
                    files[f"file-{rank}-{turn}"] = data
                counts.append((name, True))
            except Unavailable:
                counts.append((name, False))
                store = None
        return counts, files

    def keep_collecting():
        store = machine(bucket, tmp_path, deadline=5)
        while not done.wait(0.15):
            with suppress(Unavailable):
                collect(store, 0)

    with ThreadPoolExecutor(7) as pool:
        collector = pool.submit(keep_collecting)
        try:
            results = list(pool.map(write, range(6)))
        finally:
            done.set()
    collector.result()
    reader, made = machine(bucket, tmp_path), changes(bucket)
    tries = [each for counts, _ in results for each in counts]
    for name in {name for name, _ in tries} - {None}:
        values = [int(edit.entry.target) for each in made for edit in each.edits if edit.path == name.encode()]
        assert values == list(range(1, len(values) + 1))
        assert tries.count((name, True)) <= len(values) <= tries.count((name, True)) + tries.count((name, False))
    assert len({(each.writer, each.sequence) for each in made}) == len(made)
    assert read_all(reader).items() >= {name: data for _, files in results for name, data in files.items()}.items()
    assert (verify(reader).files, verify(reader).metadata) == ([], [])
    assert any(not each.parent_outline for each in made)  # some were proposals
