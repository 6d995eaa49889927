import os

from ckptfs.store.data.cache import Cache
from ckptfs.store.log.records import digest_of

MIB = 1 << 20


def fill(cache, count):
    chunks = {digest_of(data): data for data in (os.urandom(MIB) for _ in range(count))}
    for digest, data in chunks.items():
        cache.put({digest: data})
    return chunks


def test_chunks_outlive_the_process_and_are_private(tmp_path):
    chunks = fill(Cache(str(tmp_path / "cache")), 3)
    cache = Cache(str(tmp_path / "cache"))
    assert {digest: cache.get(digest) for digest in chunks} == chunks
    assert (tmp_path / "cache").stat().st_mode & 0o077 == 0


def test_two_processes_stay_under_one_limit_and_keep_the_newest(tmp_path):
    caches = [Cache(str(tmp_path), 16 * MIB) for _ in range(2)]
    for cache in caches * 10:
        newest = fill(cache, 3)
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 18 * MIB
    assert all(cache.get(digest) == data for digest, data in newest.items())


def test_any_damage_is_a_miss_and_the_chunk_can_be_cached_again(tmp_path):
    for number, damage in enumerate(
        [lambda data: data[:-1], lambda data: data[::-1], lambda data: b"\xff" * len(data)]
    ):
        for suffix in ("", ".index"):
            directory = tmp_path / f"{number}{suffix}"
            ((digest, data),) = fill(Cache(str(directory)), 1).items()
            (path,) = (path for path in directory.iterdir() if path.suffix == suffix)
            path.write_bytes(damage(path.read_bytes()))
            cache = Cache(str(directory))
            assert cache.get(digest) is None
            cache.put({digest: data})
            assert cache.get(digest) == data


def test_chunks_that_are_put_together_come_back_apart(tmp_path):
    chunks = {digest_of(data): data for data in map(os.urandom, (1, 700, 3, MIB, 64))}
    cache = Cache(str(tmp_path))
    cache.put(dict(list(chunks.items())[1:3]))
    cache.put(chunks)
    assert cache.size == sum(map(len, chunks.values()))
    assert {digest: Cache(str(tmp_path)).get(digest) for digest in chunks} == chunks
