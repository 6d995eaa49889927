"""One suite for every backend."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ckptfs.store.backends.connecting import connect


@pytest.fixture(params=["directory", "s3"])
def backend(request, tmp_path):
    if request.param == "directory":
        return connect(str(tmp_path / "new" / "store"))
    bucket, server = request.getfixturevalue("bucket"), request.getfixturevalue("server")
    return connect(f"s3://{bucket}/a b+c/é~%&=?#", server.endpoint)


def test_objects_are_read_whole_and_by_range(backend):
    backend.put("a/key", [b"01234", memoryview(b"56789")])
    assert backend.get("a/key") == b"0123456789"
    assert [backend.get("a/key", span) for span in ((2, 3), (8, 5), (10, 1))] == [b"234", b"89", b""]


def test_a_missing_object_is_none_and_may_be_deleted(backend):
    backend.put("a/key", [b""])
    assert backend.get("a/key") == b""
    backend.delete("a/key")
    backend.delete("a/key")
    assert backend.get("a/key") is None
    assert backend.get("a/key", (0, 1)) is None
    assert list(backend.list("a/")) == list(backend.list("never/")) == []


def test_one_of_many_racers_creates_a_key(backend):
    with ThreadPoolExecutor(8) as pool:
        for key in map(str, range(10)):
            won = list(pool.map(lambda racer, key=key: backend.create(f"a/{key}", bytes([racer])), range(8)))
            assert won.count(True) == 1
            assert backend.get(f"a/{key}") == bytes([won.index(True)])


def test_listing_is_in_order_across_pages_and_can_start_late(backend):
    keys = [f"a/{number:04}" for number in range(1010)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: backend.put(key, [b"xy"]), keys))
    listed = list(backend.list("a/"))
    assert [(item.key, item.size) for item in listed] == [(key, 2) for key in keys]
    assert [item.key for item in backend.list("a/", after="a/1007")] == keys[-2:]
    assert listed[0].modified == pytest.approx(time.time(), abs=600)
