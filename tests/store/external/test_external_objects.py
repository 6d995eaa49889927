import os
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ckptfs.operations.view import view_of
from ckptfs.store.backends.interface import Listed
from ckptfs.store.external.blocks import Changed
from ckptfs.store.external.folders import ExternalFolder, gather, updated
from ckptfs.store.log.entries import NAME_MAX, File, find, walk
from ckptfs.writing.transaction import commit
from tests.catalog.memory_runs import torch_saved
from tests.external_buckets import ExternalBucket
from tests.storing import save


@pytest.fixture
def external(server, bucket):
    return ExternalBucket(server, bucket)


def test_every_key_has_a_valid_path_of_its_own():
    parts = ["", ".", "..", "%", "%2E", "a", "a.pt", "\0", "é" * 200, "é" * 201]
    for seed in range(30):
        rng = random.Random(seed)
        keys = {"/".join(rng.choices(parts, k=rng.randint(1, 3))) for _ in range(60)} - {""} | {"d/" * 500 + "deep"}
        found = gather([Listed(key, 1, 0, "etag") for key in keys], "", 0)
        folder = updated(ExternalFolder(), found, True, (), lambda path: False)
        paths = {os.fsdecode(file.content.key): path for path, file in folder.walk()}
        assert paths.keys() == keys
        assert not {path[:depth] for path in paths.values() for depth in range(len(path))} & set(paths.values())
        for key, path in paths.items():
            for name in path[:-1] if key.endswith("/") else path:
                assert name not in ("", ".", "..") and not {"/", "\0"} & set(name) and len(name.encode()) <= NAME_MAX


def test_odd_names_and_long_listings_arrive_and_no_stores_own_objects(external, connect):
    odd = {key: key.encode() for key in ("a b+c%20&?#.txt", "é/ü", "~tilde", "z")}
    many = [f"{folder}/{number}" for folder in ("inner/.ckptfs/log", "many") for number in range(1010)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(external.put, [odd, *({key: b""} for key in many)]))
    save(connect(), own=b"own")
    store = connect()
    files = {"/".join(path): entry.content for path, entry in walk(store.runs()) if isinstance(entry, File)}
    assert files.keys() == {*odd, *many[1010:], "own"}
    assert {key: store.open(files[key]).read(0, 100) for key in odd} == odd


def test_directories_keep_their_identity_through_listings_and_commits(external, connect):
    external.put({"a/1": b"1", "b/1": b"1", "b/2": b"2"})
    store = connect()
    first = store.runs()
    store.external.expire()
    assert store.runs() is first
    external.put({"b/3": b"3"})
    store.external.expire()
    save(store, own=b"own")
    commit(store, lambda transaction: transaction.remove(("b", "1")))
    assert find(store.runs(), ("a",)) is find(first, ("a",))
    assert sorted(find(store.runs(), ("b",)).children) == ["2", "3"]


def test_a_layer_costs_little_and_a_second_read_nothing(external, connect, proxy, tmp_path):
    import torch

    weights = {f"w{number}": torch.randn(100_000) for number in range(60)}
    data = torch_saved(weights)
    external.put({"m/step-1.pt": data})

    def traffic(action):
        before = proxy.sent_down
        action(view_of(connect(endpoint=proxy.endpoint, cache_dir=tmp_path / "kept")))
        return proxy.sent_down - before

    def read_layer(view):
        array = view.step("m/1").arrays()["w30"].open()
        assert array.read(0, array.size) == np.asarray(weights["w30"]).tobytes()

    def read_whole(view):
        reader, rng = view.store.open(find(view.runs, ("m", "step-1.pt")).content), random.Random(0)
        for offset in [*range(0, len(data), 1 << 20), *(rng.randrange(len(data)) for _ in range(30))]:
            assert reader.read(offset, 1_100_000) == data[offset : offset + 1_100_000]
        view.store._fetches._pool.shutdown()

    assert traffic(read_layer) < 3 << 20
    assert traffic(read_layer) < 20_000
    assert traffic(read_whole) < len(data)
    assert traffic(read_whole) < 20_000
    for segment in (tmp_path / "kept/chunks").iterdir():
        if not segment.suffix:
            segment.write_bytes(bytes(segment.stat().st_size))
    assert traffic(read_whole) > len(data)


def test_a_local_file_that_changes_is_neither_read_nor_deleted(connect, tmp_path):
    (tmp_path / "store").mkdir()
    (file := tmp_path / "store/file").write_bytes(b"old")
    store = connect(str(file.parent))
    content = find(store.runs(), ("file",)).content
    file.write_bytes(b"new")
    os.utime(file, (1, 1))
    with pytest.raises(Changed):
        store.open(content).read(0, 3)
    assert not store.backend.delete_external("file", content.etag) and file.exists()


def test_an_archived_object_spoils_only_its_own_step_and_only_until_it_is_restored(external, connect, proxy):
    external.put({f"m/step-{step}.pt": torch_saved({"w": np.ones(1, np.float32)}) for step in (1, 2)})
    proxy.fault = lambda request: "403 archived" if "step-1.pt" in request.path else None
    view = view_of(connect(endpoint=proxy.endpoint))
    first, second = view.models.steps(view.runs, "m")
    assert (first.incomplete[0], second.complete) == ("step-1.pt is archived in the store", True)
    proxy.recover()
    assert list(view.step("m/1").arrays()) == ["w"]
