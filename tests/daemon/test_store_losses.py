import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from ckptfs.cli.services import sync_loops
from ckptfs.daemon.pull.puller import Pull
from ckptfs.daemon.push import losses
from ckptfs.errors import BrokenLog
from ckptfs.store.log.replay import key_of
from ckptfs.store.log.state import Commit
from ckptfs.store.repair import repair
from ckptfs.store.verification import verify
from ckptfs.writing.transaction import commit
from tests import syncing
from tests.daemon.push import test_pusher
from tests.daemon.push.test_pusher import weights, work_a_while
from tests.servers import wait_until

job = test_pusher.job


class Accidents:
    """What happens to a job's store. After each, the job is a new process unless it is `running`."""

    def __init__(self, job, connect, root):
        self.job, self.connect, self.root, self.running = job, connect, root, False
        self.store = root / "store"

    def sync(self, files=None, **options):
        self.job.write(files or {})
        self.job.once(**options)
        return self.job.store.log.state.number

    def elsewhere(self):
        return self.connect(str(self.store))

    def restart(self):
        if not self.running:
            self.job.stack.close()
            cache, self.job.store = self.job.store.cache_dir, self.elsewhere()
            self.job.store.cache_dir = cache

    def remove(self, name):
        commit(self.job.store, lambda transaction: transaction.remove(("m", name)))
        self.job.store.append(lambda state: Commit(sequence=1, forget_before=state.time + 1))  # and from the history

    def back_up(self):
        shutil.copytree(self.store, self.root / "backup")

    def restore(self, later_commits=0):
        shutil.rmtree(self.store)
        shutil.copytree(self.root / "backup", self.store)
        other = self.elsewhere()
        for number in range(later_commits):
            commit(other, lambda transaction, name=str(number): transaction.make_directory((name,)))
        self.restart()

    def lose(self, number):
        (self.store / key_of(number)).unlink()
        self.restart()

    def repair(self):
        other = self.elsewhere()
        repair(other, verify(other).breaks)
        self.restart()

    def lose_packs(self):
        for pack in (self.store / ".ckptfs/packs").iterdir():
            pack.unlink()
        assert verify(self.elsewhere()).files
        self.restart()

    def pull(self):
        with closing(Pull(self.job.store, str(self.root / "inbox"), ("m",), None, None)) as pull:
            pull.pull(pull.newest())
        return pull

    def write_ledger_as_first_release(self):
        self.job.stack.close()
        (place,) = Path(self.job.store.cache_dir, "sync").glob("*.db")
        with closing(sqlite3.connect(place)) as database, database:
            for path, record in database.execute("select path, record from synced").fetchall():
                old = msgspec.msgpack.encode(msgspec.msgpack.decode(record)[:2])
                database.execute("update synced set record = ? where path = ?", (old, path))


@pytest.fixture
def it(job, connect, tmp_path):
    return Accidents(job, connect, tmp_path)


def steps(*numbers):
    return {f"step-{number}.pt": weights(number) for number in numbers}


@pytest.mark.parametrize(("later_commits", "first_release"), [(0, False), (9, False), (0, True)])
def test_what_a_restored_store_lacks_is_sent_again_but_not_what_was_pruned(it, later_commits, first_release):
    it.sync(steps(0, 1) | {"notes": b"old"})
    it.remove("step-0.pt")
    it.back_up()
    it.job.write({"pause": b""})
    it.sync(steps(2, 3) | {"notes": b"new"})
    if first_release:
        it.write_ledger_as_first_release()
    it.restore(later_commits)
    it.sync()
    assert it.job.stored() == steps(1, 2, 3) | {"notes": b"new", "pause": b""}
    it.remove("step-2.pt")
    it.restart()
    assert it.job.once().left_out() == 2


@pytest.mark.parametrize("running", [False, True])
def test_what_a_repair_went_without_is_sent_again_but_not_what_was_pruned(it, monkeypatch, running):
    monkeypatch.setattr(losses, "_LOOK_SECONDS", 0)
    it.sync(steps(0))
    lost = it.sync(steps(1))
    it.sync(steps(2, 3))
    it.remove("step-0.pt")
    it.remove("step-2.pt")
    it.running = running
    if running:
        (push := it.job.start()).work()
    it.lose(lost)
    if not running:
        with pytest.raises(BrokenLog):
            it.sync()
    it.repair()
    if running:
        wait_until(lambda: work_a_while(push) or push.stored_files)
    else:
        it.sync()
    assert it.job.stored() == steps(1, 3)


@pytest.mark.parametrize("how", ["restart", "running", "no record", "renamed"])
def test_a_damaged_file_is_healed_once(it, monkeypatch, how):
    monkeypatch.setattr(losses, "_LOOK_SECONDS", 0)
    it.sync(steps(1))
    it.running = how == "running"
    if it.running:
        (push := it.job.start()).work()
    it.lose_packs()
    if how == "no record":
        shutil.rmtree(os.path.join(it.job.store.cache_dir, "sync"))
    if how == "renamed":
        (it.job.dir / "step-1.pt").rename(it.job.dir / "step-2.pt")
    if it.running:
        wait_until(lambda: work_a_while(push) or push.stored_files)
    else:
        it.sync()
    assert not verify(it.elsewhere()).files
    assert it.job.once().stored_files == 0


def test_delete_spares_the_stores_last_good_step_until_the_lost_one_is_back(it, monkeypatch):
    it.sync(steps(1) | {"step-2.pt": weights(0)})
    it.back_up()
    it.sync(steps(2))
    it.restore()
    (it.job.dir / "step-1.pt").unlink()
    with open(it.job.dir / "step-2.pt", "ab"):  # so that it cannot be sent
        it.sync(delete=True)
        assert "step-1.pt" in it.job.stored()
    it.sync(delete=True)
    assert it.job.stored() == steps(2)


def test_a_pull_keeps_what_the_store_has_lost_until_the_store_has_newer(it):
    it.sync({"last.pt": weights(1), "step-1/model.pt": weights(1)})
    it.back_up()
    it.sync({"last.pt": weights(2), "step-1/optimizer.pt": weights(3)})
    it.pull()
    pulled = syncing.local_files(it.root / "inbox")
    it.restore()
    for _ in range(2):
        assert ["has lost saves" in str(error) for error in it.pull().problems.values()] == [True]
        assert syncing.local_files(it.root / "inbox") == pulled
    it.sync({"last.pt": weights(4)})
    assert not it.pull().problems
    assert syncing.local_files(it.root / "inbox") == pulled | {"last.pt": weights(4)}


def test_a_pull_from_a_broken_log_brings_what_there_is_and_fails(it):
    it.sync(steps(1))
    lost = it.sync(steps(2))
    it.sync({"train.log": b"x"})
    it.lose(lost)
    pull = Pull(it.job.store, str(it.root / "inbox"), ("m",), None, None)
    with closing(pull), pytest.raises(BrokenLog):
        sync_loops.pull_once(pull)
    assert syncing.local_files(it.root / "inbox") == steps(1)
