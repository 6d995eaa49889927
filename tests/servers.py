"""A MinIO server on loopback, for tests and benchmarks."""

import os
import secrets
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import minio

REPOSITORY = Path(__file__).parent.parent
TOOLS = REPOSITORY / ".tools" / "bin"
USER, PASSWORD = "tester", "tester-password"
OFFLINE = {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true", "MINIO_UPDATE": "off"}


def use_test_credentials():
    """Whatever the machine's own AWS settings are, none of them is used."""
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ.update(
        OFFLINE,
        AWS_ACCESS_KEY_ID=USER,
        AWS_SECRET_ACCESS_KEY=PASSWORD,
        AWS_REGION="us-east-1",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_ENDPOINT_URL="http://127.0.0.1:1",
    )


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=30.0, pause=0.02):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, f"still not true after {seconds} s: {condition}"
        time.sleep(pause)
    return result


@dataclass(frozen=True)
class Server:
    port: int
    pid: int

    @property
    def endpoint(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def client(self):
        return minio.Minio(f"127.0.0.1:{self.port}", USER, PASSWORD, secure=False, region="us-east-1")

    def new_bucket(self):
        name = f"bucket-{secrets.token_hex(6)}"
        self.client.make_bucket(name)
        return name

    def stored_bytes(self, bucket):
        return sum(item.size for item in self.client.list_objects(bucket, recursive=True))

    def empty(self, bucket):
        for item in self.client.list_objects(bucket, recursive=True):
            self.client.remove_object(bucket, item.object_name)

    def is_up(self):
        try:
            return urllib.request.urlopen(f"{self.endpoint}/minio/health/cluster", timeout=2).status == 200
        except OSError:
            return False


@contextmanager
def minio_server(directory, disks=("data",)):
    """Several `disks`, such as "a/d{1...4}" and "b/d{1...4}", are a pool each."""
    directory.mkdir(parents=True, exist_ok=True)
    port = free_port()
    settings = {**OFFLINE, "MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": PASSWORD, "MINIO_BROWSER": "off"}
    command = [TOOLS / "minio", "server", "--quiet", "--address", f"127.0.0.1:{port}"]
    command += [directory / each for each in disks]
    settings["MINIO_CI_CD"] = "on"  # or it refuses pools on the system's own disk
    with open(directory / "log", "w") as log:
        process = subprocess.Popen(command, env={**settings, "HOME": str(directory)}, stdout=log, stderr=log)
    try:
        server = Server(port, process.pid)
        wait_until(server.is_up, 60)
        yield server
    finally:
        process.kill()
        process.wait()
