import os
import random
import shutil
import threading

import numpy as np
import pytest

from ckptfs.errors import Damaged
from ckptfs.store import collector, verification
from ckptfs.store.chunk_table import ChunkTable, keys_of
from ckptfs.store.collector import collect
from ckptfs.store.log import chunk_index, snapshots
from ckptfs.store.log.chunk_index import Location, Pack, PackedChunk
from ckptfs.store.log.index import scan, segments
from ckptfs.store.log.index.segments import SEGMENTS
from ckptfs.store.log.replay import key_of
from ckptfs.store.log.state import Commit
from ckptfs.store.repair import repair_index
from ckptfs.store.unattended import ELECTIONS, UnattendedCollector
from ckptfs.store.verification import verify
from ckptfs.writing.saver import Saver
from tests.mounting import ckptfs
from tests.servers import wait_until
from tests.store import test_collector
from tests.storing import SOAK, checkpoint, floats, nudged, read_all, remove, save


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(chunk_index, "MAX_INLINE", 8)
    monkeypatch.setattr(chunk_index, "_MAX_RECENT", 5)
    monkeypatch.setattr(chunk_index, "_REBUILT_ROWS", 20)
    monkeypatch.setattr(segments, "BLOCK_ROWS", 4)
    monkeypatch.setattr(segments, "SEGMENT_ROWS", 24)
    monkeypatch.setattr(scan, "BATCH_ROWS", 30)
    monkeypatch.setattr(collector, "_MAX_MOVED", 5)
    monkeypatch.setattr(verification, "_MAX_ROWS", 40)


@pytest.fixture
def where(tmp_path):
    return str(tmp_path / "store")


def snapshot(store):
    store.log.close()
    store.log.refresh()
    store.log.replay.write_snapshot(store.backend)


def segment_files(tmp_path):
    return sorted((tmp_path / "store" / SEGMENTS).glob("*"))


def step(seed):
    return checkpoint(**{f"w{number}": floats(100 * seed + number, 300) for number in range(20)})


@pytest.fixture
def files(connect, where):
    """What a store holds whose index is all in segments."""
    store, files = connect(where), {f"step-{number}": step(number) for number in range(4)}
    for name, data in files.items():
        save(store, **{name: data})
        snapshot(store)
    return files


def requests_of(store):
    """Returns a list that gets the method and the key of each request, with its thread's name."""
    made = []
    for method in ("get", "put", "create", "list", "delete"):

        def call(key, *rest, method=method, original=getattr(store.backend, method), **options):  # noqa: B008
            made.append((method, key, threading.current_thread().name))
            return original(key, *rest, **options)

        setattr(store.backend, method, call)
    return made


class Model:
    """The index, as a dict of packs."""

    def __init__(self):
        self.packs, self.damaged = {}, frozenset()

    def copies(self, digest):
        found = [
            Location(digest, pack, 10 * place, 10, chunk.base)
            for pack, chunks in reversed(self.packs.items())
            for place, chunk in enumerate(chunks)
            if chunk.digest == digest
        ]
        return sorted(found, key=lambda copy: ((digest, copy.pack) in self.damaged, bool(copy.base)))

    def sound(self, digest, whole=False):
        usable = (copy for copy in self.copies(digest) if (digest, copy.pack) not in self.damaged)
        return next((copy for copy in usable if not copy.base or (not whole and self.sound(copy.base, True))), None)

    def kept(self, digest, whole=False):
        sound = self.sound(digest, whole)
        copies = {sound} if sound else {copy for copy in self.copies(digest) if not (whole and copy.base)}
        return copies.union(*(self.kept(copy.base, True) for copy in copies if copy.base))


@pytest.mark.parametrize("seed", range(4 * SOAK))
def test_the_index_agrees_with_a_dict_whatever_happens_to_its_segments(connect, where, tmp_path, seed):
    rng, model, stores, shares_keys = random.Random(seed), Model(), [connect(where) for _ in range(3)], seed % 2
    starts = [bytes([rng.choice([0, 1, 255])]) * 8 if shares_keys else rng.randbytes(8) for _ in range(80)]
    digests = [start + rng.randbytes(20) + bytes(4) for start in starts]
    for number in range(70):
        chunks = [PackedChunk(it, 10, rng.choice([b"", b"", rng.choice(digests)])) for it in rng.sample(digests, 5)]
        dropped = rng.sample(list(model.packs), min(rng.choice([0] * 12 + [1, 1, 1, 12]), len(model.packs)))
        model.packs = {name: each for name, each in model.packs.items() if name not in dropped} | {
            f"0-{number}": chunks
        }
        damaged = {copy for copy in model.damaged if copy[1] in model.packs}
        model.damaged = frozenset(damaged | {(it.digest, f"0-{number}") for it in chunks if rng.random() < 0.15})
        packs = (Pack(f"0-{number}", tuple(chunks)),)
        commit = Commit(sequence=1, packs=packs, dropped_packs=tuple(dropped), damaged=model.damaged)
        writer = rng.choice(stores[:2])
        writer.append(lambda _, commit=commit: commit)
        writer.log.close()
        if rng.random() < 0.3:
            snapshot(writer)
        if rng.random() < 0.1 and (found := segment_files(tmp_path)):
            victim = rng.choice(found)
            victim.unlink() if rng.random() < 0.5 else victim.write_bytes(victim.read_bytes()[::-1])
        if rng.random() < 0.1:
            stores[rng.randrange(3)] = connect(where)
        reader = rng.choices(stores, [3, 3, 1])[0]
        if rng.random() < 0.2:
            shutil.rmtree(reader.cache_dir, ignore_errors=True)
        reader.log.refresh()
        index, asked = reader.log.index, rng.sample(digests, 8)
        assert [index.copies(it) for it in asked] == [model.copies(it) for it in asked]
        assert [index.sound(it) for it in asked] == [model.sound(it) for it in asked]
        if number % 5 == 4:
            assert sorted(index.locations()) == sorted(copy for it in digests for copy in model.copies(it))
            table = ChunkTable(index)
            picked = np.isin(np.arange(len(table.packs)), table.kept(keys_of(asked)))
            kept, expected = set(table.locations(picked)), set().union(*map(model.kept, asked))
            if shares_keys:
                assert kept >= {copy for it in asked for copy in model.kept(it) if not copy.base and copy.digest == it}
            else:
                assert kept == expected
                assert list(table.are_sound(keys_of(asked))) == [bool(model.sound(it)) for it in asked]
    assert segment_files(tmp_path)


def test_opening_reads_no_segment_and_a_lookup_one_block_of_each_level(connect, where, tmp_path, files):
    shutil.move(tmp_path / "store" / SEGMENTS, tmp_path / "aside")
    store = connect(where, cache_dir=tmp_path / "shared")
    shutil.move(tmp_path / "aside", tmp_path / "store" / SEGMENTS)
    assert not store.log.index.needs_snapshot
    made, digest = requests_of(store), os.urandom(32)
    assert store.log.index.copies(digest) == []
    assert 1 <= len(made) <= len(store.log.index.freeze().levels)
    later = connect(where, cache_dir=tmp_path / "shared")
    made = requests_of(later)
    assert later.log.index.copies(digest) == made == []


def test_a_small_store_has_no_segments_and_asks_for_none(connect, where, tmp_path):
    store = connect(where)
    save(store, a=b"a")
    made = requests_of(store)
    snapshot(store)
    assert [method for method, key, _ in made if "/log/" not in key] == ["put", "list"]
    assert not segment_files(tmp_path)


def test_a_snapshot_writes_only_what_is_new_and_old_segments_go(connect, where, tmp_path, files):
    store, written = connect(where), []
    for number in range(12):
        made = requests_of(store)
        save(store, **{f"new-{number}": step(10 + number)})
        snapshot(store)
        written.append(sum(method == "put" and key.startswith(SEGMENTS) for method, key, _ in made))
    images = [snapshots.read_index(store.backend, snapshots.key_of(it))[1] for it in snapshots.numbers(store.backend)]
    assert {path.name for path in segment_files(tmp_path)} == set().union(*(image.segments for image in images))
    assert min(written) == 1 and len(images[-1].segments) > 12 and len(images[-1].levels) <= 3


def test_a_process_whose_segments_were_merged_away_goes_on_without_the_log(connect, where, tmp_path, files, caplog):
    reader, writer, before = connect(where), connect(where), set(segment_files(tmp_path))
    content = reader.log.state.root.children["step-0"].content
    for number in range(4, 30):
        if before & set(segment_files(tmp_path)):
            save(writer, **{f"step-{number}": step(number)})
            snapshot(writer)
    assert not before & set(segment_files(tmp_path))
    made = requests_of(reader)
    assert reader.open(content).read(0, content.size) == files["step-0"]
    assert not [key for _, key, _ in made if "/log/" in key] and not caplog.text
    save(reader, again=files["step-1"])
    assert read_all(reader) == read_all(connect(where))


def test_a_read_ahead_leaves_its_lookups_to_other_threads(connect, where, files):
    store = connect(where)
    made, content = requests_of(store), store.log.state.root.children["step-0"].content
    store.expect_read(content)
    wait_until(lambda: store.chunks.is_cached(content.pieces[0].digest))
    assert made and threading.current_thread().name not in {thread for *_, thread in made}


@pytest.mark.parametrize("harm", [os.unlink, lambda path: path.write_bytes(path.read_bytes()[:-1] + b"?")])
def test_lost_segments_cost_no_data_and_verify_names_and_repairs_them(connect, where, tmp_path, files, harm):
    remove(connect(where), "step-0")
    del files["step-0"]
    lost = segment_files(tmp_path)
    for path in lost:
        harm(path)
    assert read_all(connect(where)) == files
    found = verify(connect(where))
    assert (found.files, found.metadata) == ([], [SEGMENTS + path.name for path in lost])
    shutil.copytree(where, tmp_path / "copy")
    assert collect(connect(str(tmp_path / "copy")), 0).freed_bytes
    assert read_all(connect(str(tmp_path / "copy"))) == files
    assert repair_index(connect(where)) == found.metadata
    assert verify(connect(where)).metadata == []
    assert read_all(connect(where)) == files


def test_the_commands_name_and_repair_a_lost_segment(where, tmp_path, files):
    (lost := segment_files(tmp_path)[-1]).unlink()
    assert lost.name in ckptfs("verify", where, check=False).stdout
    assert "in place of 1 segment" in ckptfs("verify", where, "--repair").stdout
    assert "every file is whole" in ckptfs("verify", where).stdout


def test_nothing_is_collected_if_a_segment_and_its_commits_are_both_lost(connect, where, tmp_path, files):
    for path in (*segment_files(tmp_path), *(tmp_path / "store" / key_of(number) for number in (1, 2, 3))):
        path.unlink()
    store = connect(where)
    before = test_collector.packed_bytes(store)
    with pytest.raises(Damaged, match=f"nothing was collected, because {SEGMENTS}"):
        collect(store, 0)
    assert test_collector.packed_bytes(store) == before
    save(store, new=step(9))
    content = store.log.state.root.children["new"].content
    assert store.open(content).read(0, content.size) == step(9)


def test_a_collection_moves_chunks_and_keeps_bases_over_several_commits(connect, where):
    store, weights = connect(where), {f"w{number}": floats(number, 20_000) for number in range(12)}
    saver, kept = Saver(store), {}
    for number in range(3):
        own = {name: array + np.float32(number) * np.float32(np.pi) for name, array in weights.items()}
        save(store, saver, **{f"f{number}": checkpoint(**own)})
        kept[f"f{number}"] = checkpoint(**{name: nudged(own[name], 1) for name in list(own)[:5]})
        save(store, saver, **{f"f{number}": kept[f"f{number}"]})
    snapshot(store)
    assert any(copy.base for copy in store.log.index.locations())
    before = store.log.state.number
    collect(connect(where), 0)
    assert store.log.refresh().number > before + 1
    assert test_collector.packed_bytes(store) < 1.1 * sum(map(len, kept.values()))
    assert read_all(connect(where)) == kept


@pytest.mark.parametrize("seed", range(0, 2 * SOAK, 2))
def test_writers_and_collectors_race_on_segments_and_lose_nothing(connect, tmp_path, url, monkeypatch, seed):
    monkeypatch.setattr(chunk_index, "MAX_INLINE", 2)
    race = test_collector.test_eight_writers_with_wrong_clocks_and_two_collectors_race_and_lose_nothing
    race(connect, tmp_path, url, seed)
    assert segment_files(tmp_path)


def test_one_of_many_collects_in_a_period_and_a_large_store_in_another_process(connect, where, files, monkeypatch):
    stores = [connect(where) for _ in range(6)]
    stores[0].configure("grace", 0.0)
    remove(stores[0], "step-0")
    del files["step-0"]
    before, now = test_collector.packed_bytes(stores[0]), stores[0].backend.now()
    for store in stores:
        store.prepare_to_write()
        store.log.refresh()
    for period in (1, 2):
        made = []
        for store in stores:
            monkeypatch.setattr(store.backend, "now", lambda period=period: now + 100 * period)
            made.append(requests_of(store))
            UnattendedCollector(store)()
        own = threading.current_thread().name
        assert [sum(thread == own for *_, thread in each) for each in made] == [2 + period, 1, 1, 1, 1, 1]
        assert len(list(stores[0].backend.list(ELECTIONS))) == 1
    assert test_collector.packed_bytes(stores[0]) < before
    assert read_all(connect(where)) == files
