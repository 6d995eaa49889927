"""The units and the mount helper, installed below a scratch root and run as systemd and mount(8) would run them."""

import configparser
import os
import shlex
import socket
import subprocess
from contextlib import contextmanager

import psutil
import pytest

from ckptfs import control
from ckptfs.mount import mountpoint
from tests.catalog.memory_runs import saved
from tests.mounting import ckptfs
from tests.servers import PASSWORD, USER, wait_until
from tests.syncing import stored_files, write


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    ckptfs("install-units", "--root", root)
    ckptfs("install-units", "--user", "--root", root, env={**os.environ, "XDG_CONFIG_HOME": "/config"})
    return root


@contextmanager
def started(unit, settings, home):
    """Yields the process once it has said that it is ready."""
    parser = configparser.ConfigParser(interpolation=None)
    parser.read_string(unit.read_text().replace("%i", "job").replace("%C", str(home)))
    service = parser["Service"]
    assert (service["Type"], service["Restart"]) == ("notify", "on-failure")
    settings = {"AWS_ACCESS_KEY_ID": USER, "AWS_SECRET_ACCESS_KEY": PASSWORD, "AWS_REGION": "us-east-1", **settings}
    command = []
    for word in shlex.split(service["ExecStart"]):
        command += (
            [settings[word[2:-1]]] if word[:2] == "${" else settings[word[1:]].split() if word[0] == "$" else [word]
        )
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager, open(home / "journal", "w") as journal:
        address, stream = f"ckptfs-test-{os.getpid()}", os.fstat(journal.fileno())
        manager.bind(f"\0{address}")
        manager.settimeout(30)
        environment = {
            **dict([service["Environment"].split("=")]),
            **settings,
            "AWS_EC2_METADATA_DISABLED": "true",
            "HOME": str(home),
            "PATH": os.defpath,
            "NOTIFY_SOCKET": f"@{address}",
            "JOURNAL_STREAM": f"{stream.st_dev}:{stream.st_ino}",
        }
        process = subprocess.Popen(command, env=environment, stderr=journal, cwd="/")
        try:
            assert manager.recv(99) == b"READY=1"
            yield process
        finally:
            process.kill()
            process.wait()
    assert {line[:3] for line in (home / "journal").read_text().splitlines()} == {"<6>"}


@pytest.mark.parametrize(("folder", "flags"), [("etc/systemd/system", []), ("config/systemd/user", ["--user"])])
def test_systemd_finds_no_fault_in_the_units(root, tmp_path, folder, flags):
    units = [root / folder / f"ckptfs-{name}@job.service" for name in ("mount", "sync")]
    environment = {**os.environ, "XDG_RUNTIME_DIR": str(tmp_path)}
    result = subprocess.run(["systemd-analyze", *flags, "verify", *units], capture_output=True, env=environment)
    assert result.returncode == 0, result.stderr
    assert b"ckptfs-" not in result.stdout + result.stderr


def test_system_units_stop_before_the_network(root):
    units = list((root / "etc/systemd/system").iterdir())
    assert ["\nAfter=network-online.target" in unit.read_text() for unit in units] == [True, True]


@pytest.mark.parametrize("folder", ["etc/systemd/system", "config/systemd/user"])
@pytest.mark.parametrize("name", ["mount", "sync"])
def test_a_unit_that_is_stopped_right_after_a_save_stores_it(root, server, url, connect, tmp_path, folder, name):
    place = tmp_path / "my job"
    options = {"mount": "--write-back --cache-size 1G", "sync": "--keep-last 3"}[name]
    settings = {"STORE": url, "AWS_ENDPOINT_URL": server.endpoint, "OPTIONS": options, "MODEL": "m"}
    settings |= {"MOUNTPOINT": str(place), "DIR": str(place)}
    try:
        with started(root / folder / f"ckptfs-{name}@.service", settings, tmp_path) as process:
            write(place / "runs/m" if name == "mount" else place, {"step-1.pt": saved()})
            process.terminate()
            assert process.wait(30) == 0
        assert not control.is_mountpoint(str(place))
    finally:
        if control.is_mountpoint(str(place)):
            mountpoint.detach(str(place), lazy=True)
    assert stored_files(connect()) == {"step-1.pt": saved()}


def test_the_helper_mounts_an_fstab_line_and_its_uploads_outlast_umount(root, proxy, url, connect, tmp_path):
    place, helper = tmp_path / "mnt", root / "sbin/mount.ckptfs"
    (tmp_path / "keys").write_text(f"[job]\naws_access_key_id={USER}\naws_secret_access_key={PASSWORD}\n")
    environment = {name: value for name, value in os.environ.items() if "ACCESS_KEY" not in name}
    options = f"rw,_netdev,nofail,write_back,endpoint_url={proxy.endpoint},credentials={tmp_path}/keys,profile=job"
    mistyped = subprocess.run([helper, url, place, "-o", "wirte_back"], capture_output=True, text=True)
    assert (mistyped.returncode, "'wirte_back' is not a mount option" in mistyped.stderr) == (2, True)
    subprocess.run([helper, url, place, "-f", "-o", options], check=True)
    assert not place.exists()
    subprocess.run([helper, url, place, "-n", "-o", options], check=True, env=environment)
    try:
        daemon = psutil.Process(control.ask(str(place), "status")["pid"])
        proxy.latency = 0.1
        write(place / "runs/m", {"step-1.pt": saved()})
    finally:
        mountpoint.detach(str(place), lazy=False)
    wait_until(lambda: "PUT packs" in [request.kind for request in proxy.requests])
    daemon.terminate()  # as systemd does to what a mount unit leaves
    store = connect()
    wait_until(lambda: stored_files(store) == {"step-1.pt": saved()})


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ("user,noauto", "rw,nosuid,nodev,noexec"),
        ("users,exec,ro", "ro,nosuid,nodev"),
        ("owner,group,nodiratime,strictatime,lazytime,iversion,silent,comment=a,x-a.b=c", "rw,nosuid,nodev"),
        ("defaults,suid,dev,sync,dirsync,write_back,uid=nobody,gid=7", "rw,nosuid,nodev"),
    ],
)
def test_mount_takes_the_generic_options_of_an_fstab_line(root, tmp_path, options, flags):
    """In a mount namespace, where the helper can be where mount(8) looks for it."""
    (tmp_path / "mnt").mkdir()
    (tmp_path / "fstab").write_text(f"{tmp_path}/store {tmp_path}/mnt ckptfs {options},cache_dir={tmp_path}/cache\n")
    script = """
        mount --bind "$0/sbin" /sbin
        mount --no-mtab --fstab fstab "$PWD/mnt"
        trap 'umount --no-mtab mnt' EXIT
        findmnt --noheadings --output VFS-OPTIONS mnt
        stat --format %u:%g mnt/runs
    """
    said = subprocess.check_output(["unshare", "--mount", "sh", "-ec", script, root], cwd=tmp_path, timeout=60)
    assert said.decode().split() == [f"{flags},relatime", "65534:7" if "uid" in options else "0:0"]
