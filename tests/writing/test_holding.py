"""Holds, and saves that outlast a collection."""

import os

import numpy as np
import pytest

from ckptfs.adapters.sources import BytesSource
from ckptfs.store.collector import collect
from ckptfs.store.data.upload import Stale
from ckptfs.store.log.holds import MAX_IDLE_SECONDS
from ckptfs.writing import holding
from ckptfs.writing.holding import Holder, Holders
from ckptfs.writing.saver import NewFile, Saver
from ckptfs.writing.transaction import commit
from tests.storing import checkpoint, floats, nudged, read_all, remove, save

MIB = 1 << 20


@pytest.fixture
def machine(connect, tmp_path):
    return lambda **options: connect(str(tmp_path / "store"), **options)


def later(store, monkeypatch, seconds):
    now = store.backend.now
    monkeypatch.setattr(store.backend, "now", lambda: now() + seconds)


def test_a_hold_keeps_its_chunks_and_packs_until_it_has_been_idle_for_a_week(machine, monkeypatch):
    store = machine()
    holder = Holder(store)
    held = (upload := holder.upload()).add(data := os.urandom(1000))
    upload.finish()
    holder.secure(upload)
    (uncommitted := holder.upload()).add(os.urandom(1000))
    uncommitted.finish()
    store.log.replay.write_snapshot(store.backend)
    other = machine()
    assert other.log.replay.snapshot and not read_all(other)
    later(other, monkeypatch, MAX_IDLE_SECONDS - 100)
    assert collect(other, 0).freed_bytes == 0
    assert other.chunks.get(held.digest) == data
    later(other, monkeypatch, 200)
    assert collect(other, 0).stored_bytes == 0
    assert not other.log.state.holds and not list(other.backend.list(".ckptfs/packs/"))
    with pytest.raises(Stale):
        commit(store, lambda transaction: transaction.make_directory(("d",)), uploads=[uncommitted])


def test_a_daemon_renews_a_hold_that_is_in_use_and_ends_one_that_is_not(machine, monkeypatch):
    save(store := machine(), f=os.urandom(1000))
    holders = Holders(store, "spool")
    (holder := holders.new()).keep(store.digests(store.log.state.root.children["f"].content))
    remove(store, "f")
    for _ in range(3):
        later(store, monkeypatch, MAX_IDLE_SECONDS * 0.6)
        holders.tend()
        assert collect(store, 0).stored_bytes
    del holder
    holders.tend()
    assert not collect(store, 0).stored_bytes


@pytest.mark.parametrize("long_seconds", [0, 1000])
def test_collections_do_not_restart_a_save(machine, monkeypatch, long_seconds):
    monkeypatch.setattr(holding, "LONG_SECONDS", long_seconds)
    store, other, data = machine(), machine(), os.urandom(192 * MIB)  # well over what is in flight at once
    save(other, old=data[: 4 * MIB])
    remove(other, "old")

    class Collected(BytesSource):
        def read(self, offset, length):
            if offset and length > MIB:
                collect(other, 0)
                store.log.refresh()
            return super().read(offset, length)

    Saver(store).save({("f",): NewFile(Collected(data))})
    assert store.sender.sent_bytes < 1.5 * len(data)
    assert not other.log.refresh().holds
    collect(other, 0)
    assert read_all(other) == {"f": data}


def test_a_step_larger_than_the_cache_keeps_some_deltas(machine):
    saver, sent = Saver(machine(cache_size=4 * MIB)), [0]
    for step in range(4):
        arrays = {f"w{number}": nudged(floats(number, 65536), step) for number in range(32)}
        save(saver.store, saver, **{f"step-{step}.safetensors": checkpoint(**arrays)})
        sent.append(saver.store.sender.sent_bytes)
    assert all(each < 0.8 * sent[1] for each in np.diff(sent)[1:]), sent
    assert saver.store.sender.missed_delta_bytes
