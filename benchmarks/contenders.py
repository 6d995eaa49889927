"""ckptfs and its peers behind one interface. Each context is one machine with an empty cache."""

import json
import os
import shutil
import subprocess
import tempfile
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import torch

from tests.mounting import Mount
from tests.servers import PASSWORD, TOOLS, USER, free_port, wait_until


class Mounted:
    def __init__(self, directory, wait=lambda: None, mount=None):
        self.directory = directory
        self.wait_until_stored = wait
        self.mount = mount

    def save(self, value, name):
        torch.save(value, self.directory / name)

    def load(self, name):
        return torch.load(self.directory / name)


@contextmanager
def scratch():
    directory = Path(tempfile.mkdtemp(prefix="ckptfs-bench-"))
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def ckptfs(server, bucket, *flags, make_directory=True):
    with scratch() as home:
        mount = Mount(f"s3://{bucket}", server.endpoint, home, flags)
        try:
            mount.start()
            if make_directory:
                (mount.runs / "model").mkdir(exist_ok=True)
            yield Mounted(mount.runs / "model", mount.flush, mount)
            mount.unmount()
        finally:
            mount.remove()


def write_back(server, bucket):
    return ckptfs(server, bucket, "--write-back")


@contextmanager
def _served_by(command, mountpoint, environment):
    mountpoint.mkdir()
    process = subprocess.Popen(command, env={**os.environ, **environment}, stdout=subprocess.DEVNULL)
    try:
        wait_until(lambda: os.path.ismount(mountpoint))
        yield
    finally:
        subprocess.run(["fusermount3", "-uz", mountpoint], check=False)
        process.kill()
        process.wait()


@contextmanager
def s3fs(server, bucket):
    with scratch() as home:
        options = f"url={server.endpoint},use_path_request_style,use_cache={home}/cache,dbglevel=crit"
        options += ",multipart_size=32,parallel_count=8,max_dirty_data=-1"
        credentials = {"AWSACCESSKEYID": USER, "AWSSECRETACCESSKEY": PASSWORD}
        with _served_by(["s3fs", bucket, home / "mnt", "-f", "-o", options], home / "mnt", credentials):
            yield Mounted(home / "mnt")


def rclone_remote(server, bucket):
    return f":s3,provider=Minio,env_auth=true,endpoint='{server.endpoint}':{bucket}"


RCLONE = [
    TOOLS / "rclone",
    *("--config=", "--log-level=ERROR", "--s3-chunk-size=32M", "--s3-upload-concurrency=8", "--s3-disable-checksum"),
]


@contextmanager
def rclone(server, bucket):
    with scratch() as home:
        control = f"127.0.0.1:{free_port()}"

        def stored():
            request = urllib.request.Request(f"http://{control}/vfs/stats", method="POST")
            cache = json.load(urllib.request.urlopen(request))["diskCache"]
            if cache["uploadsInProgress"] or cache["uploadsQueued"]:
                return False
            # A file joins the queue a moment after it is closed.
            saved = {os.path.join(top, name) for top, _, names in os.walk(home / "mnt") for name in names}
            return saved <= {f"{home}/mnt/{o.object_name}" for o in server.client.list_objects(bucket, recursive=True)}

        command = [*RCLONE, "mount", rclone_remote(server, bucket), home / "mnt", f"--cache-dir={home}/cache"]
        command += ["--vfs-cache-mode=full", "--vfs-write-back=1ms", "--vfs-read-ahead=256M", "--use-server-modtime"]
        command += ["--transfers=8", "--rc", f"--rc-addr={control}"]
        with _served_by(command, home / "mnt", {}):
            yield Mounted(home / "mnt", lambda: wait_until(stored, 600))


class _Connector:
    def __init__(self, server, bucket):
        from s3torchconnector import S3Checkpoint, S3ClientConfig

        self._checkpoint = S3Checkpoint("us-east-1", server.endpoint, S3ClientConfig(force_path_style=True))
        self._bucket = bucket

    def save(self, value, name):
        with self._checkpoint.writer(f"s3://{self._bucket}/{name}") as writer:
            torch.save(value, writer)

    def wait_until_stored(self):
        """`save` has."""

    def load(self, name):
        with self._checkpoint.reader(f"s3://{self._bucket}/{name}") as reader:
            return torch.load(reader)


@contextmanager
def s3torchconnector(server, bucket):
    yield _Connector(server, bucket)


CONTENDERS = (ckptfs, s3fs, rclone, s3torchconnector)
