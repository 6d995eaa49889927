import math
import mmap
import os
import random
import shutil
import threading
import time
from contextlib import ExitStack, closing

import numpy as np
import pytest

from ckptfs.adapters.sources import BytesSource
from ckptfs.daemon import local_files
from ckptfs.daemon.push import backlog, schedule
from ckptfs.daemon.push.pusher import Push, PushOptions
from ckptfs.errors import UsageError
from ckptfs.operations import pruning
from ckptfs.operations.retention import Policy
from ckptfs.operations.view import view_of
from ckptfs.store.log import records
from ckptfs.store.log.edits import Move, Put
from ckptfs.store.log.entries import find
from ckptfs.store.log.replay import key_of
from ckptfs.store.log.state import Commit
from ckptfs.writing.saver import NewFile, Saver
from tests import syncing
from tests.adapters.unusual_files import hdf5_at_each_stage
from tests.catalog.memory_runs import saved
from tests.servers import wait_until
from tests.syncing import stored_files, write


def weights(seed, suffix=".pt", count=50_000):
    return saved(suffix, w=np.random.default_rng(seed).random(count, np.float32))


class Job:
    """A directory, and a sync of it that works only when it is told to."""

    def __init__(self, directory, store, stack):
        self.dir, self.store, self.stack = directory, store, stack
        directory.mkdir()

    def write(self, files):
        for name, data in files.items():
            write(self.dir, {name: data})
            time.sleep(0.005)  # so that each has a later time

    def start(self, **options):
        self.stack.close()
        push = Push(self.store, str(self.dir), ("m",), PushOptions(**{"settle": 0.05, **options}))
        return self.stack.enter_context(closing(push))

    def once(self, **options):
        push = self.start(**options)
        push.finish()
        return push

    def stored(self):
        return stored_files(self.store)

    def assert_mirrored(self):
        assert self.stored() == syncing.local_files(self.dir)

    def commits(self):
        numbers = range(1, self.store.log.state.number + 1)
        return [records.fetch(self.store.backend, key_of(number), Commit).edits for number in numbers]

    def puts(self):
        return [sorted(edit.path.decode()[2:] for edit in edits if isinstance(edit, Put)) for edits in self.commits()]

    def while_uploading(self, monkeypatch, action):
        """Runs `action` once, in the middle of the next large file."""
        read, waiting = local_files.LocalFile._read, [action]

        def interrupted(file, offset, length):
            data = read(file, offset, length)
            if length > 100_000 and file.bytes_read and waiting:
                waiting.pop()()
            return data

        monkeypatch.setattr(local_files.LocalFile, "_read", interrupted)


@pytest.fixture
def job(connect, tmp_path, monkeypatch):
    monkeypatch.setattr(schedule, "PAUSE", 0.02)
    with ExitStack() as stack:
        yield Job(tmp_path / "job", connect(str(tmp_path / "store")), stack)


def work_a_while(push, seconds=0.15):
    """Until all is stored that falls due within `seconds`, however slow the machine is."""
    push.work()
    time.sleep(seconds)
    while push.work() == 0:
        pass


def test_files_links_modes_and_times_are_mirrored_and_temporary_names_are_not(job):
    kept = {"step-1.pt": weights(1), "a/b/notes": b"x", "empty": b"", "last.pt": "step-1.pt", "caf\udce9\n": b"y"}
    job.write({**kept, ".tmpAb3xYz": weights(2), "tmp-checkpoint-2/model.pt": weights(2)})
    os.mkfifo(job.dir / "pipe")
    (job.dir / "step-1.pt").chmod(0o640)
    assert not job.once().backlog.pending
    assert job.stored() == kept
    file = find(job.store.log.state.root, ("m", "step-1.pt"))
    assert (file.mode, file.mtime_ns) == (0o640, (job.dir / "step-1.pt").stat().st_mtime_ns)


def test_each_step_is_one_commit_with_what_names_it_and_the_newest_goes_first(job):
    for n in 1, 2, 3:
        job.write({f"step-{n}/model.pt": weights(n), f"step-{n}/vocab.txt": b"a"})
    job.write({"latest": b"step-3", "best": "step-1", "config.yaml": b""})
    time.sleep(0.05)
    job.once()
    assert job.puts() == [
        ["config.yaml"],
        ["latest", "step-3/model.pt", "step-3/vocab.txt"],
        ["step-2/model.pt", "step-2/vocab.txt"],
        ["best", "step-1/model.pt", "step-1/vocab.txt"],
    ]


@pytest.mark.parametrize("cache_is_lost", [False, True])
def test_a_restart_opens_no_unchanged_file(job, monkeypatch, cache_is_lost):
    job.write({"step-1.pt": weights(1), "notes": b"x"})
    job.once()
    if cache_is_lost:
        shutil.rmtree(os.path.join(job.store.cache_dir, "sync"))
    job.write({"new": b"y"})
    opened, open_file = set(), local_files.LocalFile.__init__
    monkeypatch.setattr(local_files.LocalFile, "__init__", lambda *given: opened.add(given[2]) or open_file(*given))
    job.once()
    assert opened == {("m", "new")}
    job.assert_mirrored()


def test_a_rewrite_that_keeps_the_size_and_the_time_is_stored(job):
    job.write({"last.pt": weights(1)})
    job.once()
    before = (job.dir / "last.pt").stat()
    job.write({"last.pt": weights(2)})
    os.utime(job.dir / "last.pt", ns=(before.st_atime_ns, before.st_mtime_ns))
    job.once()
    job.assert_mirrored()


@pytest.mark.parametrize("mapped", [False, True])
def test_a_step_waits_for_a_file_that_parses_but_is_still_open(job, mapped):
    whole, push = weights(1, ".safetensors"), job.start()
    job.write({"step-1/optimizer.pt": weights(2), "step-1/model.safetensors": whole[:-999] + bytes(999)})
    with open(job.dir / "step-1/model.safetensors", "r+b") as file:
        writer = mmap.mmap(file.fileno(), 0) if mapped else open(file.name, "r+b")  # noqa: SIM115
    work_a_while(push)
    assert job.stored() == {}
    with writer:
        writer.write(whole)
    wait_until(lambda: push.work() and job.stored())
    job.assert_mirrored()
    assert len(job.commits()) == 1


def test_what_a_killed_writer_left_is_reported_and_never_stored(job):
    job.write({"last.pt": weights(0)})
    job.once()
    whole = weights(1, ".safetensors")
    job.write({"last.pt": weights(1)[:-99], "step-1/a.safetensors": whole[:9999], "step-1/b.pt": weights(2)})
    job.write({"step-2.pt": b""})
    os.truncate(job.dir / "step-1/a.safetensors", len(whole))
    problems = job.once().problems()
    assert {"/".join(path[1:]) for path in problems} == {"last.pt", "step-1/a.safetensors", "step-2.pt"}
    assert job.stored() == {"last.pt": weights(0)}


def test_a_file_that_changes_while_it_is_read_is_not_published(job, monkeypatch):
    job.write({"last.pt": weights(1, count=3_000_000)})
    newer = weights(2, count=3_000_000)

    def overwrite():
        with open(job.dir / "last.pt", "r+b") as file:
            file.write(newer)

    job.while_uploading(monkeypatch, overwrite)
    push = job.start()
    wait_until(lambda: push.work() and job.stored())
    assert job.stored() == {"last.pt": newer}
    assert len(job.commits()) == 1


@pytest.mark.parametrize("names", [["last.pt"], ["model.pt", "optimizer.pt"], ["step-1/a.pt", "step-1/b.pt"]])
@pytest.mark.parametrize("is_local", [True, False])
def test_whole_versions_are_stored_of_a_step_that_is_overwritten_during_every_upload(job, monkeypatch, names, is_local):
    if not is_local:
        monkeypatch.setattr(local_files, "_LOCAL", set())
    push, saves, seen = job.start(), [], []

    def overwrite():
        saves.append(dict.fromkeys(names, weights(len(saves))))
        job.write(saves[-1])

    overwrite()
    monkeypatch.setattr(push._saver, "save", lambda *given, save=push._saver.save: overwrite() or save(*given))

    def has_stored_three():
        push.work()
        if (stored := job.stored()) and stored not in seen:
            seen.append(stored)
        return len(seen) == 3

    wait_until(has_stored_three)
    assert all(stored in saves for stored in seen)


def test_a_writer_that_never_pauses_has_whole_versions_stored(job, monkeypatch):
    monkeypatch.setattr(schedule, "PAUSE", 60)
    monkeypatch.setattr(schedule, "LOG_SECONDS", 0.1)
    push, versions, done = job.start(), [weights(n, count=1_000_000) for n in range(3)], threading.Event()

    def train():
        while not done.wait(0.03):
            versions.append(versions.pop(0))
            (job.dir / "last.pt").write_bytes(versions[0])

    (thread := threading.Thread(target=train)).start()
    try:
        wait_until(lambda: push.work() is None or len(job.commits()) >= 2)
    finally:
        done.set()
        thread.join()
    assert job.stored()["last.pt"] in versions


def test_a_step_that_is_overwritten_with_a_pause_between_its_files_is_not_mixed(job):
    job.write({"last/model.pt": weights(1)})
    time.sleep(0.05)
    job.write({"last/optimizer.pt": weights(1)})
    job.once()
    push = job.start(settle=30)
    job.write({"last/model.pt": weights(2)})
    work_a_while(push)
    assert set(job.stored().values()) == {weights(1)}
    job.write({"last/optimizer.pt": weights(2)})
    work_a_while(push)
    assert set(job.stored().values()) == {weights(2)}


def test_without_a_record_another_file_of_the_same_size_and_whole_second_is_sent(job):
    Saver(job.store).save({("m", "a.pt"): NewFile(BytesSource(weights(1)), mtime_ns=10**12)})
    job.write({"a.pt": weights(2)})
    os.utime(job.dir / "a.pt", (1000, 1000))
    job.once()
    job.assert_mirrored()


def test_steps_that_are_deleted_during_an_upload_are_stored_whole_or_not_at_all(job, monkeypatch):
    steps = [{f"step-{n}/{name}.pt": weights(n) for name in ("model", "optimizer")} for n in (1, 2, 3)]
    job.write(steps[0] | steps[1])

    def rotate():
        os.renames(job.dir / "step-1/optimizer.pt", job.dir / "step-3/model.pt")  # a delete, whose inode is used again
        shutil.rmtree(job.dir / "step-2")
        job.write(steps[2])

    monkeypatch.setattr(Push, "_send", lambda push, batch, send=Push._send: (send(push, batch), push._look()))
    job.while_uploading(monkeypatch, rotate)
    time.sleep(0.05)
    push = job.start(settle=30)
    wait_until(lambda: push.work() and "step-3/model.pt" in job.stored())
    work_a_while(push)
    assert job.stored() == steps[1] | steps[2]


def test_a_step_that_looks_unfinished_waits_but_not_for_ever(job):
    job.write({"step-1/model.pt": weights(1), "step-1/optimizer.pt": weights(2)})
    job.once()
    shutil.rmtree(job.dir / "step-1")
    job.write({"step-2/model.pt": weights(3), "step-3/config.json": b"{}"})
    job.write({"other/checkpoint-1/training_args.bin": b"", "other/checkpoint-1/model.pt": weights(4)})
    job.write({"third/step-1/model.pt": weights(5), "third/step-1/.tmpAb3xYz": b""})
    work_a_while(job.start(settle=30))
    assert len(job.stored()) == 2
    assert not job.once().backlog.pending
    assert len(job.stored()) == 7


def test_where_writers_cannot_be_seen_a_file_has_to_settle(job, monkeypatch):
    monkeypatch.setattr(local_files, "_LOCAL", set())
    job.write({"step-1.pt": weights(1), "step-2.safetensors": saved(".safetensors", w=np.zeros(9999))})
    push = job.start(settle=100)
    assert push.work() - time.monotonic() == pytest.approx(100, abs=20)
    for closed in True, False:  # it was opened again before the look, and that event came after
        push.backlog.note_closed({("m", "step-1.pt"): closed})
    work_a_while(push)
    assert job.stored() == {}
    push.backlog.note_closed({("m", "step-1.pt"): True})
    work_a_while(push)
    assert list(job.stored()) == ["step-1.pt"]
    assert push.work() - time.monotonic() > 1000  # zeros may be room for what is yet to come
    job.once()
    job.assert_mirrored()


def test_renames_send_nothing_and_leave_no_old_name(job):
    job.write({"step-1/model.pt": weights(1), "step-1/deep/x": b"x", "last.pt": weights(2)})
    job.once()
    (job.dir / "step-1").rename(job.dir / "step-01")
    (job.dir / "last.pt").rename(job.dir / "previous.pt")
    content = find(job.store.log.state.root, ("m", "last.pt")).content
    job.once()
    job.assert_mirrored()
    assert sum(isinstance(edit, Move) for edits in job.commits() for edit in edits) == 3
    model = find(job.store.log.state.root, ("m",))
    assert (sorted(model.children), model.children["previous.pt"].content) == (["previous.pt", "step-01"], content)


def test_an_open_log_is_sent_as_it_grows_even_during_a_long_upload(job, monkeypatch):
    monkeypatch.setattr(schedule, "LOG_SECONDS", 0.05)
    push = job.start()
    with open(job.dir / "train.log", "ab", buffering=0) as log:
        log.write(b"a" * 70_000)
        wait_until(lambda: push.work() and job.stored())

        def append():
            log.write(b"b")
            wait_until(lambda: job.stored()["train.log"].endswith(b"b"))

        job.write({"step-1.pt": weights(1)})
        save = push._saver.save
        monkeypatch.setattr(
            push._saver, "save", lambda files, first: (("m", "step-1.pt") in files and append()) or save(files, first)
        )
        wait_until(lambda: push.work() and "step-1.pt" in job.stored())
    job.assert_mirrored()
    assert not job.store.log.state.history


def test_a_local_delete_reaches_the_store_only_when_asked_and_spares_others_files_and_pins(job):
    job.write({f"step-{n}/model.pt": weights(n) for n in range(1, 5)})
    job.once()
    pruning.set_pin(job.store, view_of(job.store).models, "m", 2, True)
    other = job.dir.with_name("other")
    write(other, {"step-3/model.pt": weights(9), "theirs": b""})
    with closing(Push(job.store, str(other), ("m",), PushOptions(settle=0.05))) as push:
        push.finish()
    for n in 1, 2, 3:
        shutil.rmtree(job.dir / f"step-{n}")
    job.once()
    assert len(job.stored()) == 5
    job.once(delete=True)
    assert sorted(find(job.store.log.state.root, ("m",)).children) == ["step-2", "step-3", "step-4", "theirs"]


@pytest.mark.parametrize("left", [None, {}, {"train.log": b"restarted"}, {"step-9.pt": b"PK\3\4"}])
def test_a_directory_that_lost_all_its_steps_deletes_nothing(job, left):
    files = {"step-1.pt": weights(1), "notes": b"x"}
    job.write(files)
    job.once()
    shutil.rmtree(job.dir)
    if left is not None:
        job.dir.mkdir()
        job.write(left)
    job.once(delete=True)
    assert job.stored().items() >= files.items()


def test_a_pruned_step_stays_out_until_it_is_written_again_and_then_comes_whole(job):
    for n in 1, 2:
        job.write({f"step-{n}/model.pt": weights(n), f"step-{n}/optimizer.pt": weights(n)})
    job.once()
    verdicts = pruning.carry_out(job.store, view_of(job.store).models, "m", Policy(keep_last=1))
    assert [verdict.name for verdict in verdicts if not verdict.reason] == ["1"]
    assert (job.once().left_out(), len(job.stored())) == (2, 2)
    job.write({"step-1/model.pt": weights(3)})
    job.once()
    job.assert_mirrored()


def test_retention_prunes_the_store_and_sends_no_step_that_it_would_remove(job):
    job.write({"step-1.pt": weights(1)})
    job.once()
    job.write({f"step-{n}.pt": weights(n) for n in range(2, 7)} | {"best.pt": "step-3.pt"})
    time.sleep(0.05)
    assert not job.once(policy=Policy(keep_last=2)).backlog.pending
    assert sorted(job.stored()) == ["best.pt", "step-3.pt", "step-5.pt", "step-6.pt"]
    assert sum(map(len, job.puts())) == 5
    assert len(syncing.local_files(job.dir)) == 7


def test_a_pinned_file_is_not_overwritten(job, caplog):
    job.write({"best.pt": weights(1)})
    job.once()
    pruning.set_pin(job.store, view_of(job.store).models, "m", "best", True)
    job.write({"best.pt": weights(2)})
    job.once()
    job.once()
    assert [data for _, data in sorted(job.stored().items())] == [weights(2), weights(1)]
    assert "conflict name" in caplog.text


def test_a_file_that_cannot_be_read_is_reported_and_holds_up_no_other(job, monkeypatch):
    job.write({"step-1.pt": weights(1), "step-2.pt": weights(2)})
    open_file = os.open

    def refuse(path, *flags, **options):
        if str(path).endswith("step-2.pt"):
            raise PermissionError(13, "Permission denied")
        return open_file(path, *flags, **options)

    monkeypatch.setattr(os, "open", refuse)
    monkeypatch.setattr(backlog, "_READ_AGAIN_AFTER", math.inf)
    assert job.once().problems() == {("m", "step-2.pt"): "cannot be read: Permission denied"}
    assert list(job.stored()) == ["step-1.pt"]


def test_a_second_sync_of_one_directory_is_refused(job):
    job.start()
    with pytest.raises(UsageError, match="already"):
        Push(job.store, str(job.dir), ("m",), PushOptions())


@pytest.mark.parametrize("seed", range(3))
def test_any_changes_end_in_a_mirror(job, seed, monkeypatch):
    monkeypatch.setattr("ckptfs.daemon.push.deleting._LULL", 0.01)
    chance, names = random.Random(seed), ["a", "b.log", "c.pt", "d/a", "d/c.pt", "step-1/c.pt", "step-1/a", "step-2.pt"]
    job.write({"kept/model.pt": weights(0)})
    push = job.start(delete=True, settle=0.01)
    for turn in range(40):
        name, other = chance.sample(names, 2)
        path, action = job.dir / name, chance.random()
        if action < 0.5 or not path.exists():
            job.write({name: weights(turn, count=99)})
        elif action < 0.75:
            os.renames(path, job.dir / other)
        else:
            path.unlink()
        if chance.random() < 0.4:
            work_a_while(push, 0.03)
    push.finish()
    job.assert_mirrored()


def test_a_stale_directory_does_not_overwrite_a_newer_save(job):
    job.write({"last.pt": weights(1)})
    Saver(job.store).save({("m", "last.pt"): NewFile(BytesSource(weights(2)))})
    assert "is older than the store's" in job.once().problems()["m", "last.pt"]
    assert job.stored() == {"last.pt": weights(2)}
    time.sleep(0.02)
    os.utime(job.dir / "last.pt")
    job.once()
    job.assert_mirrored()


def save_elsewhere(job, files, later):
    when = time.time_ns() + later * 10**9
    Saver(job.store).save(
        {("m", *name.split("/")): NewFile(BytesSource(data), mtime_ns=when) for name, data in files.items()}
    )


def test_a_node_sends_its_shard_though_another_stored_the_common_files_later(job):
    common = {"step-1/model.pt": weights(0), "step-1/zeros": bytes(100_000)}
    theirs = {**common, "step-1/rank0.pt": weights(1), "step-1/host.json": b"0", "latest": b"step-2"}
    job.write({**common, "step-1/rank1.pt": weights(2), "step-1/host.json": b"1", "latest": b"step-1"})
    save_elsewhere(job, theirs, later=5)
    assert set(job.once().problems()) == {("m", "step-1", "host.json"), ("m", "latest")}
    assert job.stored() == {**theirs, "step-1/rank1.pt": weights(2)}


def test_a_step_of_an_earlier_job_is_not_mixed_into_the_stores(job):
    job.write({"step-1/model.pt": weights(1), "step-1/optimizer.pt": weights(2)})
    save_elsewhere(job, theirs := {"step-1/model.pt": weights(3)}, later=3600)
    assert list(job.once().problems()) == [("m", "step-1", "model.pt")]
    assert job.stored() == theirs


def test_many_outdated_files_are_found_in_one_pass(job, monkeypatch):
    write(job.dir, {str(name): b"old" for name in range(50)})
    save_elsewhere(job, {str(name): b"new" for name in range(50)}, later=3600)
    time.sleep(0.05)
    push, sent = job.start(), []
    monkeypatch.setattr(push, "_send", lambda batch, send=push._send: sent.append(batch) or send(batch))
    push.finish()
    assert (len(push.problems()), len(sent)) == (50, 1)


def test_another_file_with_the_same_inode_size_and_time_is_no_rename(job):
    job.write({"a.pt": weights(1)})
    os.utime(job.dir / "a.pt", (1000, 1000))
    job.once()
    (job.dir / "a.pt").rename(job.dir / "b.pt")
    job.once()
    job.assert_mirrored()
    (job.dir / "b.pt").rename(job.dir / "c.pt")  # as if it were deleted, and tar had got its inode
    job.write({"c.pt": weights(2)})
    os.utime(job.dir / "c.pt", (1000, 1000))
    job.once()
    assert job.stored() == {"b.pt": weights(1), "c.pt": weights(2)}


def test_a_readable_hdf5_file_is_stored_though_it_is_marked_open(job, tmp_path):
    stages = hdf5_at_each_stage(tmp_path)
    files = {"step-1.h5": stages["flushed"], "step-2.h5": stages["continued"]}
    job.write(files | {"step-3.h5": stages["written"]})
    job.once()
    assert job.stored() == files
    assert view_of(job.store).step("m").name == "1"


def test_nemos_marker_leaves_the_store_with_the_local_one_even_without_delete(job):
    job.write({"step=1.ckpt": weights(1), "step=1-unfinished": b""})
    job.once()
    job.assert_mirrored()
    (job.dir / "step=1-unfinished").unlink()
    job.once()
    assert list(job.stored()) == ["step=1.ckpt"]
