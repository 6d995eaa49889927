import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ckptfs.errors import Damaged
from ckptfs.store.collector import collect
from ckptfs.store.log.chunk_index import PACKS
from ckptfs.store.verification import verify
from ckptfs.writing.saver import Saver
from tests.storing import SOAK, checkpoint, floats, nudged, read_all, remove, save


def packed_bytes(store):
    return sum(item.size for item in store.backend.list(PACKS))


def before_first(store, method, folder, action):
    """Pause `store` at its next such request, for as long as `action` takes."""
    original = getattr(store.backend, method)

    def paused(key, *arguments):
        if folder in key:
            setattr(store.backend, method, original)
            action()
        return original(key, *arguments)

    setattr(store.backend, method, paused)


def test_deleted_files_stay_for_the_grace_period_and_then_go(connect):
    store = connect()
    save(store, kept=b"kept")
    save(store, gone=os.urandom(100_000))
    remove(store, "gone")
    assert collect(store, 3600).freed_bytes == 0
    assert len(store.log.state.history) == 1
    assert collect(store, 0).freed_bytes > 100_000
    assert packed_bytes(store) < 100
    assert read_all(connect()) == {"kept": b"kept"}


def test_mostly_dead_packs_are_repacked_under_a_reader_and_bases_are_kept(connect):
    store, weights = connect(), floats(0)
    saver = Saver(store)
    save(store, saver, first=checkpoint(w=weights, other=floats(1, 400_000)))
    second = checkpoint(w=nudged(weights, 1))
    save(store, saver, second=second)
    assert any(copy.base for copy in store.log.index.locations())
    reader = connect()
    content = reader.log.state.root.children["second"].content
    remove(store, "first")
    collect(store, 0)
    assert packed_bytes(store) < len(second)
    assert reader.open(content).read(0, content.size) == second


@pytest.mark.parametrize("relies_on", ["its own packs", "a deleted file's chunks", "a deleted file as its base"])
def test_a_writer_that_is_paused_before_its_commit_sends_again_what_was_collected(connect, relies_on):
    writer, other, weights = connect(), connect(), floats(0)
    saver = Saver(writer)
    save(writer, saver, old=checkpoint(w=weights))
    new = checkpoint(
        w={"its": floats(1), "a d": weights}[relies_on[:3]] if "base" not in relies_on else nudged(weights, 1)
    )

    def collect_all():
        remove(other, "old")
        collect(other, 0, orphan_age=0 if relies_on == "its own packs" else 3600)

    before_first(writer, "create", "/log/", collect_all)
    save(writer, saver, new=new)
    assert other.log.state.collected
    assert read_all(connect()) == {"new": new}


def test_a_collector_that_is_paused_spares_what_was_reused_meanwhile(connect):
    collector, writer, data = connect(), connect(), os.urandom(100_000)
    save(writer, old=data)
    remove(writer, "old")
    before_first(collector, "create", "/log/", lambda: save(writer, new=data))
    collect(collector, 0)
    assert read_all(connect()) == {"new": data}


def test_a_collector_that_is_paused_before_deleting_takes_nothing_that_was_saved_again(connect):
    collector, writer, data = connect(), connect(), os.urandom(100_000)
    save(writer, old=data)
    remove(writer, "old")
    before_first(collector, "delete", "/packs/", lambda: save(writer, new=data))
    assert collect(collector, 0).freed_bytes >= len(data)
    assert read_all(connect()) == {"new": data}


def test_nothing_is_deleted_while_a_list_of_chunks_is_unreadable(connect):
    store = connect()
    save(store, a=checkpoint(**{f"w{number}": floats(number, 1000) for number in range(20)}))
    (pack,) = store.backend.list(PACKS)
    save(store, b=b"deleted")
    remove(store, "b")
    store.backend.put(pack.key, [bytes(pack.size)])
    before = packed_bytes(store)
    with pytest.raises(Damaged, match="nothing was collected"):
        collect(connect(), 0)
    assert packed_bytes(store) == before


def test_objects_that_ckptfs_did_not_write_are_left_alone(connect):
    store = connect()
    for key in (f"{PACKS}notes.txt", "model.pt"):
        store.backend.put(key, [b"theirs"])
    collect(store, 0)
    assert store.backend.get(f"{PACKS}notes.txt") == store.backend.get("model.pt") == b"theirs"


@pytest.mark.parametrize("seed", range(2 * SOAK))
def test_eight_writers_with_wrong_clocks_and_two_collectors_race_and_lose_nothing(connect, tmp_path, url, seed):
    where = url if seed % 2 else str(tmp_path / "store")
    shared, done = [floats(number, 20_000) for number in range(6)], threading.Event()

    def unreliable(number):
        store, rng = connect(where), random.Random(f"{seed} {number}")
        backend, error = store.backend, rng.choice([-86400, 0, 86400])
        create, delete, now = backend.create, backend.delete, backend.now

        def pause(call):
            return lambda *arguments: (time.sleep(rng.choice([0, 0, 0, 0.01, 0.1])), call(*arguments))[1]

        backend.create, backend.delete = pause(create), pause(delete)
        backend.now = lambda: now() + (error if number < 8 else 86400)
        return store, random.Random(f"{seed} {number} work")

    def write(number):
        (store, rng), mine = unreliable(number), {}
        saver = Saver(store)
        for _ in range(12):
            name = f"{number}-{rng.randrange(2)}"
            if name in mine and rng.random() < 0.5:
                remove(store, name)
                del mine[name]
            else:
                picked = rng.sample(range(6), 2)
                mine[name] = checkpoint(**{f"w{i}": nudged(shared[i], rng.randrange(3)) for i in picked})
                save(store, saver, **{name: mine[name]})
        return mine

    def keep_collecting(number):
        (store, rng), freed = unreliable(number), 0
        while not done.wait(rng.uniform(0, 0.3)):
            freed += collect(store, 0).freed_bytes
        return freed

    with ThreadPoolExecutor(10) as pool:
        collectors = [pool.submit(keep_collecting, number) for number in (8, 9)]
        try:
            expected = {name: data for mine in pool.map(write, range(8)) for name, data in mine.items()}
        finally:
            done.set()
    assert sum(collector.result() for collector in collectors) > 0
    store = connect(where)
    found = verify(store)
    assert (found.files, found.earlier, found.metadata) == ([], [], [])
    assert read_all(store) == expected
