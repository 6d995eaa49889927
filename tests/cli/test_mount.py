"""What a first mount can go wrong with, and the commands around it."""

import json
import os
import subprocess
import sys
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from tests.mounting import ckptfs
from tests.proxy import serving
from tests.servers import PASSWORD, free_port
from tests.storing import checkpoint, floats


def refusal(*arguments, **settings):
    environment = {name: value for name, value in {**os.environ, **settings}.items() if value is not None}
    result = ckptfs(*arguments, check=False, env=environment, timeout=30)
    assert result.returncode
    (line,) = result.stderr.splitlines()
    assert PASSWORD not in line
    return line


def test_each_wrong_setting_gives_one_line_with_the_cause_and_the_cure(server, url, tmp_path):
    def mounting(store=url, endpoint=server.endpoint, **settings):
        return refusal("mount", store, tmp_path / "mnt", "--endpoint-url", endpoint, "--deadline", "1s", **settings)

    assert "nothing accepts the connection; check" in mounting(endpoint=f"http://127.0.0.1:{free_port()}")
    assert "must look like https://" in mounting(endpoint=f"127.0.0.1:{server.port}")
    assert "no password in it" in mounting(endpoint=f"http://user:{PASSWORD}@127.0.0.1:{server.port}")
    with serving(HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler)) as web:
        assert "--endpoint-url" in mounting(endpoint=f"http://127.0.0.1:{web.server_port}")
    assert "rejects the credentials (SignatureDoesNotMatch): set" in mounting(AWS_SECRET_ACCESS_KEY="wrong")
    assert "rejects the credentials (InvalidAccessKeyId): set" in mounting(AWS_ACCESS_KEY_ID="wrong")
    assert "no credentials were found" in mounting(AWS_ACCESS_KEY_ID=None, AWS_SECRET_ACCESS_KEY=None)
    assert "AWS_SECRET_ACCESS_KEY" in mounting(AWS_SECRET_ACCESS_KEY=None)
    assert "AWS_PROFILE" in mounting(AWS_PROFILE="nobody")
    assert "does not exist" in mounting(store="s3://no-such-bucket/x")
    assert "s3://bucket/prefix" in mounting(store="gs://bucket")
    assert "s3://bucket/prefix" in mounting(store="s3:/bucket/prefix")
    assert "did you mean s3://" in mounting(store="bucket/prefix")
    assert "MOUNTPOINT" in refusal("mount", url)
    assert "with its unit" in ckptfs("gc", url, "--grace", "7", check=False).stderr
    assert not os.path.ismount(tmp_path / "mnt")


def test_a_mountpoint_that_cannot_be_used_is_refused(mount, tmp_path):
    here, store = mount(), tmp_path / "store"
    (tmp_path / "full").mkdir()
    (tmp_path / "full/file").touch()
    assert "already mounted" in refusal("mount", store, here.path)
    assert "not empty" in refusal("mount", store, tmp_path / "full")
    assert "not a directory" in refusal("mount", store, tmp_path / "full/file")
    assert "may not contain its mountpoint" in refusal("mount", store, store / "mnt")
    assert "may not contain its cache" in refusal("mount", store, tmp_path / "mnt", "--cache-dir", store / "cache")
    assert "is a mountpoint" in refusal("mount", here.path, tmp_path / "mnt")
    assert "is a mountpoint" in refusal("gc", here.path)
    assert "nothing is mounted" in refusal("flush", tmp_path / "full")


def test_a_missing_fuse_device_is_named(tmp_path):
    script = 'mount -t tmpfs tmpfs /dev && exec "$@"'
    command = [sys.executable, "-m", "ckptfs", "mount", tmp_path / "mnt"]
    result = subprocess.run(["unshare", "--mount", "sh", "-c", script, "-", *command], capture_output=True, text=True)
    assert result.returncode == 7
    assert result.stderr.startswith("ckptfs: /dev/fuse is missing: run")
    assert result.stderr.count("\n") == 1


def test_the_default_store_is_local_and_outlives_its_mount(tmp_path):
    path, data = tmp_path / "a mount, here", checkpoint(w=floats(0, 10))
    for first in (True, False):
        notice = ckptfs("mount", path).stderr
        try:
            assert ("is a new local store" in notice) == first
            if first:
                (path / "runs/m").mkdir()
                (path / "runs/m/step-7.safetensors").write_bytes(data)
            with open(path / "runs/m/step-7.safetensors", "rb") as file:
                assert "is busy" in refusal("unmount", path)
                assert file.read() == data
            status = json.loads(ckptfs("status", path, "--json").stdout)
        finally:
            ckptfs("unmount", path)
    assert status["store"] == str(tmp_path / "default-data/ckptfs/store")
    assert os.listdir(path) == []
    assert ckptfs("latest", status["store"], "m").stdout == "runs/m/step-7.safetensors\n"
    assert "the nearest is 'm'" in refusal("latest", status["store"], "mm")


@pytest.mark.parametrize(("flags", "allowed"), [((), False), (("--allow-other",), True)])
def test_a_mount_is_private_unless_it_is_shared(mount, flags, allowed):
    here = mount(*flags)
    result = subprocess.run(["sh", "-c", "echo a > file && echo b >> file"], cwd=here.runs, user=65534, check=False)
    assert (result.returncode == 0) == allowed
    assert here.cache.stat().st_mode & 0o077 == 0


def may(here, user, group, script):
    """Entered as root, since the test's own directory is closed to others."""
    result = subprocess.run(["sh", "-ec", script], cwd=here.path, user=user, group=group, extra_groups=[])
    return result.returncode == 0


@pytest.mark.parametrize("flags", [("--uid", "nobody"), ("--uid", "65534", "--allow-other")])
def test_a_mount_that_is_given_to_a_user_holds_others_to_its_modes(mount, flags):
    here = mount(*flags)
    assert may(here, 65534, 65534, "mkdir runs/m; echo a > runs/m/open; umask 077; touch runs/m/1.safetensors")
    (here.runs / "m/1.safetensors").write_bytes(checkpoint(w=floats(0, 10)))
    assert ((here.runs / "m/open").stat().st_uid, (here.runs / "m/1.safetensors").stat().st_mode) == (65534, 0o100600)
    assert may(here, 1234, 1234, "ls -l .; cat runs/m/open")
    private = "cat runs/m/1.safetensors", "cat models/m/latest/layers/w.npy", "cat .ckptfs/status/answer"
    for script in *private, "echo b > runs/m/open", "chmod 666 runs/m/open", "touch runs/new", "rm runs/m/open":
        assert [may(here, *who, script) for who in [(1234, 1234), (1234, 0), (65534, 65534)]] == [False, False, True]


def test_the_members_of_a_group_share_what_they_create(mount):
    here = mount("--gid", "4321")
    assert may(here, 1, 4321, "umask 077; mkdir runs/m; echo a > runs/m/file; cat runs/m/file")
    assert may(here, 0, 0, "umask 077; echo a > runs/secret")
    assert (here.runs / "m/file").stat().st_gid == 4321
    assert not may(here, 2, 4321, "cat runs/secret")
    for script in "cat runs/m/file", "ls models", "cat .ckptfs/status/answer", "rm -r runs/m":
        assert [may(here, 2, group, script) for group in (2, 4321)] == [False, True]
    assert "knows no 'no one'" in ckptfs("mount", here.path, "--gid", "no one", check=False).stderr


def test_help_imports_nothing_heavy():
    script = "import sys, ckptfs.cli as c; sys.modules['ckptfs.cli.main'].ckptfs.list_commands(0); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numpy", "botocore", "minio", "rich", "trio", "pyfuse3", "torch"} & set(loaded)
