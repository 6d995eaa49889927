"""A server on which two writers can create one key, and one that is slow to give its first answer."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ckptfs.errors import Refused, Unavailable
from ckptfs.store.log.replay import LOG
from tests.mounting import ckptfs
from tests.servers import free_port, minio_server
from tests.storing import read_all, save


@pytest.fixture(scope="module")
def two_pools(tmp_path_factory):
    with minio_server(tmp_path_factory.mktemp("pools"), ["a/d{1...4}", "b/d{1...4}"]) as server:
        yield server


@pytest.mark.xdist_group("pools")
def test_every_write_to_a_minio_with_two_pools_is_refused(two_pools, connect, tmp_path):
    def refused(store):
        with pytest.raises(Refused, match="several pools"):
            save(store, a=b"data")

    bucket = two_pools.new_bucket()
    for prefix in range(4):  # each is a store that has never been refused
        stores = [connect(f"s3://{bucket}/{prefix}", two_pools.endpoint) for _ in range(2)]
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(refused, stores))
        refused(connect(f"s3://{bucket}/{prefix}", two_pools.endpoint))
        assert not list(stores[0].backend.list(LOG))
    (tmp_path / "out").mkdir()
    (tmp_path / "out/file").write_text("text")
    endpoint = ("--endpoint-url", two_pools.endpoint)
    result = ckptfs("sync", tmp_path / "out", f"s3://{bucket}/new", "--model", "m", "--once", *endpoint, check=False)
    assert result.returncode == 4
    assert "several pools" in result.stderr


def test_a_minio_with_one_pool_is_not_put_through_the_long_test(connect, proxy):
    save(connect(endpoint=proxy.endpoint), a=b"data")
    assert sum(request.kind == "PUT scratch" for request in proxy.requests) == 4


def test_a_server_that_has_failed_once_does_not_pass_by_luck(connect, proxy):
    proxy.fault = lambda request: "ignore conditions"
    with pytest.raises(Refused, match="If-None-Match") as raised:
        save(connect(endpoint=proxy.endpoint), a=b"data")
    proxy.recover()
    store = connect(endpoint=proxy.endpoint)
    with pytest.raises(Refused, match="If-None-Match"):
        save(store, a=b"data")
    store.backend.delete(str(raised.value).partition(f"delete {store.backend.url}/")[2])
    save(store, a=b"data")
    assert read_all(connect()) == {"a": b"data"}


@pytest.mark.parametrize("trouble", ["503", "slow"])
def test_a_store_that_is_slow_to_answer_has_the_whole_deadline_to_open(connect, proxy, trouble):
    save(connect(), a=b"data")
    end = time.monotonic() + 4.5
    proxy.fault = lambda request: time.monotonic() < end and (time.sleep(1.5) if trouble == "slow" else trouble)
    assert read_all(connect(endpoint=proxy.endpoint, deadline=600)) == {"a": b"data"}


def test_a_refused_connection_does_not_take_the_whole_deadline(connect):
    with pytest.raises(Unavailable, match="nothing accepts the connection"):
        connect(endpoint=f"http://127.0.0.1:{free_port()}", deadline=600)
