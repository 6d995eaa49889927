"""A store in memory, with a delay for each request, limits on their rates, and faults, under the real commit code."""

import contextlib
import hashlib
import threading
import time
from collections import Counter
from unittest import mock

from ckptfs.adapters.sources import BytesSource
from ckptfs.store.backends.interface import ROOT, Listed
from ckptfs.store.data.cache import Cache
from ckptfs.store.store import Store
from ckptfs.writing.saver import NewFile, Saver

RATES = {"PUT": 3500, "GET": 5500}  # a second, as S3 has them for one prefix


@contextlib.contextmanager
def slowed(factor):
    """Run this process's clocks `factor` times as slowly, so that one machine's cores can stand in for many."""
    monotonic, wall, sleep = time.monotonic, time.time, time.sleep
    began, date = monotonic(), wall()
    with mock.patch.multiple(
        time,
        monotonic=lambda: began + (monotonic() - began) / factor,
        time=lambda: date + (monotonic() - began) / factor,
        sleep=lambda seconds: sleep(seconds * factor),
    ):
        yield


class Bucket:
    def __init__(self):
        self.objects, self.lock = {}, threading.Lock()
        self.requests, self._free = Counter(), dict.fromkeys(RATES, 0.0)

    def admit(self, method, key):
        """How long the request has to wait for its turn."""
        rate = "PUT" if method in ("PUT", "DELETE") else "GET"
        with self.lock:
            self.requests[f"{method} {key.removeprefix(ROOT).partition('/')[0]}"] += 1
            now = time.monotonic()
            self._free[rate] = max(self._free[rate], now) + 1 / RATES[rate]
            return self._free[rate] - now


class Client:
    """One machine's backend. `around` is called before and after each request takes effect, and may wait or raise."""

    url, endpoint = "sim://bucket", ""

    def __init__(self, bucket, latency=0.0, deadline=600.0):
        self.bucket, self.latency, self.deadline = bucket, latency, deadline
        self.around = lambda method, key, is_done: None

    def _request(self, method, key, effect):
        half = self.latency / 2
        self.around(method, key, False)
        time.sleep(half + self.bucket.admit(method, key))
        with self.bucket.lock:
            result = effect(self.bucket.objects)
        time.sleep(half)
        return result if self.around(method, key, True) != "lost reply" else self._request(method, key, effect)

    def _object(self, key, data):
        return data, Listed(key, len(data), self.now(), hashlib.md5(data).hexdigest())

    def get(self, key, span=None, deadline=None):
        found = self._request("GET", key, lambda objects: objects.get(key))
        return found and (found[0][span[0] : sum(span)] if span else found[0])

    def put(self, key, parts):
        new = self._object(key, b"".join(parts))
        self._request("PUT", key, lambda objects: objects.update({key: new}))

    def create(self, key, data):
        def create(objects):
            return key not in objects and not objects.update({key: self._object(key, data)})

        return self._request("PUT", key, create)

    def delete(self, key):
        self._request("DELETE", key, lambda objects: objects.pop(key, None))

    def list(self, prefix, after="", deadline=None):
        def page(objects):
            return [objects[key][1] for key in sorted(k for k in objects if k > after and k.startswith(prefix))[:1000]]

        while True:
            items = self._request("LIST", prefix, page)
            yield from items
            if len(items) < 1000:
                return
            after = items[-1].key

    def list_external(self, prefix, deep):
        return self._request("LIST", prefix, lambda objects: [])

    def now(self):
        return time.time()

    def check_retention(self):
        self._request("GET", "lifecycle", lambda objects: None)

    def may_have_pools(self, empty_key):
        return False


def machine(bucket, directory, **options):
    return Store(Client(bucket, **options), Cache(str(directory), 0), str(directory))


def save_shard(store, path, data):
    Saver(store).save({tuple(path.split("/")): NewFile(BytesSource(data))})


def save_at_once(bucket, directory, count, latency):
    """Each of `count` machines saves a shard. Gives the requests that it took, and the seconds until the last."""
    save_shard(machine(bucket, directory), "m/step-0/shard-0", b"first")
    stores, ends = [machine(bucket, directory) for _ in range(count)], []
    barrier = threading.Barrier(count + 1)

    def save(rank):
        stores[rank].backend.latency = latency
        barrier.wait()
        save_shard(stores[rank], f"m/step-1/shard-{rank}", b"shard %d" % rank)
        ends.append(time.monotonic())
        stores[rank].close()

    threads = [threading.Thread(target=save, args=(rank,)) for rank in range(count)]
    for thread in threads:
        thread.start()
    bucket.requests.clear()
    barrier.wait()
    began = time.monotonic()
    for thread in threads:
        thread.join()
    assert len(ends) == count
    return bucket.requests.copy(), max(ends) - began
