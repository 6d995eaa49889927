import itertools
import threading

import numpy as np
import pytest

from ckptfs.adapters.sources import BytesSource
from ckptfs.store.log.entries import find
from ckptfs.writing.saver import NewFile, Saver
from tests.servers import wait_until
from tests.storing import checkpoint, floats, read_all, save

CHUNK = 2 << 20  # numbers of two bytes


def test_a_delta_that_just_misses_its_budget_is_used_only_as_far_as_the_save_makes_up_for_it(connect):
    store, rng = connect(), np.random.default_rng(0)
    first = rng.integers(0, 1 << 11, (12, CHUNK // 16), np.uint16)  # stores 11 bits of 16
    second = first + rng.integers(0, 44, first.shape, np.uint16)  # and its delta 5.5
    files = {
        f"{n}.safetensors": checkpoint(**dict(zip("abcdefghijkl", it, strict=True)))
        for n, it in enumerate((first, second))
    }
    saver = Saver(store)
    for name, data in files.items():
        save(store, saver, **{name: data})
    assert 0 < sum(bool(copy.base) for copy in store.log.index.locations()) < 12
    cold = connect()
    content = find(cold.log.state.root, ("1.safetensors",)).content
    assert cold.open(content).read(0, content.size) == files["1.safetensors"]
    assert cold.fetched_bytes < content.size
    assert read_all(cold) == files


def test_a_reader_that_the_cache_serves_fetches_what_it_lacks_from_far_ahead(connect):
    store, rng = connect(), np.random.default_rng(0)
    same = {f"a{n:02}": np.full(1 << 20, n, np.float32) for n in range(45)}
    save(store, **{"0.safetensors": checkpoint(**same)})
    save(connect(), **{"1.safetensors": checkpoint(**same, z=floats(rng, 1 << 20))})
    content = find(store.log.refresh().root, ("1.safetensors",)).content
    reader = store.open(content)
    for offset in range(0, 60 << 20, 1 << 20):
        reader.read(offset, 1 << 20)
    wait_until(lambda: store.fetched_bytes > 3 << 20)


def test_reading_many_tiny_tensors_from_several_threads_looks_at_each_only_a_few_times(connect, monkeypatch):
    store, count, looks = connect(), 12_000, []
    data = checkpoint(**{f"{n:05}": np.full(200, n, np.float32) for n in range(count)})
    save(store, **{"0.safetensors": data})
    monkeypatch.setattr(store.chunks, "is_cached", lambda digest: looks.append(None) or digest in store.cache)
    reader = store.open(find(store.log.state.root, ("0.safetensors",)).content)
    lanes = [range(start, start + (1 << 20), 800) for start in range(0, len(data), 1 << 20)]
    in_turns = (zip(*lanes[first : first + 3], strict=True) for first in range(0, len(lanes), 3))
    for offset in (offset for turns in in_turns for turn in turns for offset in turn):
        assert reader.read(offset, 800) == data[offset : offset + 800]
        assert len(looks) < 100 * count


def test_weights_that_change_too_much_for_deltas_stay_out_of_the_cache_until_they_settle(connect):
    store, rng = connect(), np.random.default_rng(0)
    saver, files, cached, sent = Saver(store), {}, [], []
    for step in range(6):
        if step < 3:
            weights = floats(rng, 1 << 18)
        weights[::1000] += 1
        files[f"{step}.safetensors"] = checkpoint(w=weights)
        before = store.cache.size, store.sender.sent_bytes
        save(store, saver, **{f"{step}.safetensors": files[f"{step}.safetensors"]})
        cached.append(store.cache.size - before[0] > weights.nbytes / 2)
        sent.append(store.sender.sent_bytes - before[1] > weights.nbytes / 2)
    assert cached == [True, False, False, True, False, False]
    assert sent == [True, True, True, True, False, False]
    assert read_all(connect()) == files


def drifting(steps):
    """Steps of 100 tensors, each a small delta of the first."""
    rng = np.random.default_rng(0)
    first = rng.integers(0, 1 << 11, (100, 40_000), np.uint16)
    later = (first + rng.integers(0, 3, first.shape, np.uint16) for _ in range(steps - 1))
    return [checkpoint(**{f"{n:03}": row for n, row in enumerate(step)}) for step in (first, *later)]


@pytest.mark.parametrize("cache_size", [0, 1 << 30])
def test_a_cold_read_of_deltas_fetches_their_bases_together_and_once(connect, monkeypatch, cache_size):
    saver, steps, requests = Saver(connect()), drifting(2), []
    for number, data in enumerate(steps):
        save(saver.store, saver, **{f"{number}.safetensors": data})
    cold = connect(cache_size=cache_size)
    get = cold.backend.get
    monkeypatch.setattr(cold.backend, "get", lambda key, span: requests.append(key) or get(key, span))
    content = find(cold.log.state.root, ("1.safetensors",)).content
    assert cold.open(content).read(0, content.size) == steps[1]
    assert len(requests) < 25
    assert cold.fetched_bytes < content.size


def test_a_machine_that_read_only_deltas_saves_deltas(connect):
    saver, steps = Saver(connect()), drifting(3)
    for number, data in enumerate(steps[:2]):
        save(saver.store, saver, **{f"{number}.safetensors": data})
    resumed = Saver(connect())
    content = find(resumed.store.log.state.root, ("1.safetensors",)).content
    resumed.store.open(content).read(0, content.size)
    resumed.lineage.note(("1.safetensors",), content)
    save(resumed.store, resumed, **{"2.safetensors": steps[2]})
    assert resumed.store.sender.sent_bytes < content.size / 4
    assert list(read_all(connect()).values()).count(steps[2]) == 1


def test_a_base_that_was_damaged_on_its_way_is_fetched_again(connect, monkeypatch):
    saver, steps = Saver(connect()), drifting(2)
    for number, data in enumerate(steps):
        save(saver.store, saver, **{f"{number}.safetensors": data})
    cold = connect()
    fetch, bases = cold.chunks.fetch, {copy.base for copy in cold.log.index.locations()}

    def damaging(run):
        found = [bytearray(stored) for stored in fetch(run)]
        for copy, stored in zip(run, found, strict=True):
            stored[1000 % len(stored)] ^= len(run) > 1 and copy.digest in bases
        return [bytes(stored) for stored in found]

    monkeypatch.setattr(cold.chunks, "fetch", damaging)
    for number in (1, 0):
        content = find(cold.log.state.root, (f"{number}.safetensors",)).content
        assert cold.open(content).read(0, content.size) == steps[number]


@pytest.mark.parametrize("place", ["step-{}.safetensors", "m/step-{}.safetensors", "m/x/step-{}/model.safetensors"])
def test_each_new_process_finds_its_bases_in_the_cache_that_the_last_one_left(connect, tmp_path, place):
    files, sent = {place.format(number): data for number, data in enumerate(drifting(3))}, []
    for name, data in files.items():
        store = connect(cache_dir=tmp_path / "shared")
        Saver(store).save({tuple(name.split("/")): NewFile(BytesSource(data))})
        sent.append(store.sender.sent_bytes > len(data) / 4)
        assert store.fetched_bytes == 0
    assert sent == [True, False, False]
    assert read_all(connect()) == files


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(
    "place",
    [
        "team/seed{which}/step-{step}.safetensors",
        "jobs/8123{which}/checkpoint-{step}/model.safetensors",
        "m/{step}/ema{which}.safetensors",
        "m/epoch={step}-loss=0.{step}-rank{which}.safetensors",
        "m/ckpt-{step}.data-0000{which}-of-00002",
    ],
)
def test_files_with_the_same_tensors_each_find_their_own_bases(connect, tmp_path, place, restarts):
    rng, files, sent = np.random.default_rng(0), {}, []
    first, saver = rng.integers(0, 1 << 11, (2, 200_000), np.uint16), None
    for step, which in itertools.product(range(3), range(2)):
        if restarts or not saver:
            saver = Saver(connect(cache_dir=tmp_path / "shared"))
        numbers = first[which] + rng.integers(0, 3, 200_000, np.uint16)
        name, before = place.format(step=step, which=which), saver.store.sender.sent_bytes
        files[name] = data = numbers.tobytes() if ".data-" in place else checkpoint(w=numbers)
        saver.save({tuple(name.split("/")): NewFile(BytesSource(data))})
        sent.append(saver.store.sender.sent_bytes - before > len(data) / 4)
    assert sent == [True, True, False, False, False, False]
    assert read_all(connect()) == files


def test_readers_of_two_steps_share_the_fetch_of_their_bases(connect, monkeypatch):
    saver, steps, requests = Saver(connect()), drifting(3), []
    for number, data in enumerate(steps):
        save(saver.store, saver, **{f"{number}.safetensors": data})
    cold, release = connect(), threading.Event()
    fetch, bases = cold.chunks.fetch, {copy.base for copy in cold.log.index.locations()}

    def held(run):
        requests.extend(copy.digest for copy in run)
        assert run[0].digest not in bases or release.wait(30)
        return fetch(run)

    monkeypatch.setattr(cold.chunks, "fetch", held)
    contents = [find(cold.log.state.root, (f"{number}.safetensors",)).content for number in (1, 2)]
    deltas = [cold.pieces(content).pieces[50].digest for content in contents]
    cold.chunks.prefetch(deltas)
    wait_until(lambda: set(deltas) <= set(requests))
    release.set()
    assert all(cold.chunks.get(digest) for digest in deltas)
    assert len([digest for digest in requests if digest in bases]) == 1
