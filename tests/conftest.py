import itertools
import os
import shutil

import pytest

from ckptfs.store.store import open_store
from tests.mounting import Mount
from tests.proxy import Proxy, serving
from tests.servers import minio_server, use_test_credentials

use_test_credentials()
os.environ.update(TF_CPP_MIN_LOG_LEVEL="2", OMP_NUM_THREADS="1")


@pytest.fixture(autouse=True)
def private_directories(tmp_path, monkeypatch):
    monkeypatch.setenv("CKPTFS_CACHE_DIR", str(tmp_path / "default-cache"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "default-data"))


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("minio")
    with minio_server(directory) as running:
        yield running
    shutil.rmtree(directory)


@pytest.fixture
def proxy(server):
    with serving(Proxy(server.port)) as running:
        yield running


@pytest.fixture
def bucket(server):
    return server.new_bucket()


@pytest.fixture
def url(bucket):
    return f"s3://{bucket}/team a/prefix"


@pytest.fixture
def connect(server, url, tmp_path):
    """Opens the test's store as one more machine would, with a cache of its own."""
    opened = []

    def connect(store=url, endpoint=server.endpoint, **options):
        endpoint = endpoint if str(store).startswith("s3://") else None
        opened.append(open_store(store, endpoint, **{"cache_dir": tmp_path / f"cache-{len(opened)}", **options}))
        return opened[-1]

    yield connect
    for store in opened:
        store.close()


@pytest.fixture
def mount(server, url, tmp_path):
    """Mounts the test's store as one more machine would. A warning in its log that was not expected fails the test."""
    mounts, numbers = [], itertools.count()

    def mount(*flags, store=url, endpoint=server.endpoint, home=None, expect=()):
        home = home or tmp_path / f"machine-{next(numbers)}"
        mounts.append(Mount(str(store), endpoint, home, flags, expected=list(expect)))
        return mounts[-1].start()

    yield mount
    for mounted in mounts:
        mounted.remove()
    surprises = [line for mounted in mounts for line in mounted.surprises()]
    for mounted in mounts:
        shutil.rmtree(mounted.cache, ignore_errors=True)
    assert not surprises, "\n".join(surprises)
