import os
import signal
import threading
import urllib.request
from pathlib import Path

import numpy as np
import psutil
import pytest
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from ckptfs.cli.main import ckptfs as group
from ckptfs.errors import CkptfsError
from tests.catalog.memory_runs import saved
from tests.mounting import ckptfs
from tests.servers import free_port, wait_until
from tests.syncing import local_files, stored_files, sync_daemon, write


def weights(seed, count=1000):
    return saved(w=np.random.default_rng(seed).random(count, np.float32))


def figures(port):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
        families = text_string_to_metric_families(reply.read().decode())
    return {sample.name.removeprefix("ckptfs_"): sample.value for family in families for sample in family.samples}


@pytest.fixture
def job(tmp_path):
    (tmp_path / "job").mkdir()
    return tmp_path / "job"


@pytest.fixture
def daemon(job, url, proxy, tmp_path):
    def daemon(*flags, directory=job):
        home = tmp_path / f"home-of-{directory.name}"
        return sync_daemon(home, directory, url, "--model=m", "--endpoint-url", proxy.endpoint, *flags)

    return daemon


def hold_packs(proxy):
    """Gives an event that is set when an upload has begun, and one that lets it go on."""
    begun, release = threading.Event(), threading.Event()

    def hold(request):
        if request.kind == "PUT packs":
            begun.set()
            release.wait(60)

    proxy.fault = hold
    return begun, release


def test_once_fails_unless_all_is_stored_and_pull_brings_it_back(job, tmp_path):
    store, files = tmp_path / "store", {"step-1.pt": weights(1), "step-2/model.pt": weights(2)}
    write(job, files | {"step-3\x1b.pt": weights(3)[:-9]})
    result = ckptfs("sync", job, store, "--model=team/m", "--once", check=False)
    assert result.returncode == 1
    assert "step-3\\x1b.pt is cut short" in result.stderr
    assert "Stored 2 files" in result.stdout and "is a new local store" in result.stderr
    (job / "step-3\x1b.pt").unlink()
    assert "Stored 0 files" in ckptfs("sync", job, store, "--model=team/m", "--once").stdout
    pull = ("sync", tmp_path / "back", store, "--model=team/m", "--once", "--pull")
    assert "Pulled 2 steps" in ckptfs(*pull).stdout
    assert local_files(tmp_path / "back") == files
    (tmp_path / "back/step-1.pt").write_bytes(b"mine")
    result = ckptfs(*pull, check=False)
    assert (result.returncode, "changed here" in result.stderr) == (1, True)


def test_once_needs_to_write_only_if_something_has_changed(job, url, proxy, tmp_path):
    once = ("sync", job, url, "--model=m", "--once", "--endpoint-url", proxy.endpoint, "--cache-dir", tmp_path / "c")
    write(job, {"step-1.pt": weights(1)})
    ckptfs(*once)
    proxy.fault = lambda request: None if request.method == "GET" else "403"
    assert "Stored 0 files" in ckptfs(*once).stdout
    write(job, {"step-2.pt": weights(2)})
    refused = ckptfs(*once, check=False)
    assert refused.returncode and "may not write" in refused.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("job store --model ../x", "cannot name a model"),
        ("job store --model /", "cannot name a model"),
        ("job job/store --model m", "inside"),
        ("job store --model m --cache-dir job/cache", "inside"),
        ("job . --model m", "may not contain"),
        ("s3://bucket job --model m --pull", "local directory"),
        ("absent store --model m", "no directory"),
        ("job/file store --model m", "not a directory"),
        ("job store --model m --as pt", "need --pull"),
        ("job store --model m --pull --delete", "deletes nothing"),
        ("job store --model m --keep-best 1 --metric accuracy", "go together"),
    ],
)
def test_a_request_that_cannot_work_is_refused_before_anything_is_written(job, monkeypatch, arguments, message):
    monkeypatch.chdir(job.parent)
    write(job, {"file": b""})
    with pytest.raises(CkptfsError, match=message):
        CliRunner().invoke(group, ["sync", "--once", *arguments.split()], catch_exceptions=False)
    assert list(job.parent.rglob("*")) == [job, job / "file"]


def test_sigterm_right_after_a_save_waits_until_it_is_stored(job, daemon, proxy, connect):
    begun, release = hold_packs(proxy)
    with daemon() as running, open(job / "step-2.pt", "wb", buffering=0) as unfinished:
        unfinished.write(weights(2))
        write(job, {"step-1.pt": weights(1), "train.log": b"done"})
        running.process.terminate()
        assert begun.wait(30)
        assert running.process.poll() is None
        release.set()
        assert running.process.wait(30) == 0
    assert sorted(stored_files(connect())) == ["step-1.pt", "train.log"]
    assert "step-2.pt is being written" in running.log


def test_sigkill_in_an_upload_and_a_restart_end_with_all_stored(job, daemon, proxy, connect):
    write(job, {f"step-{n}/{name}.pt": weights(n, 3_000_000) for n in (1, 2) for name in ("model", "optimizer")})
    begun, release = hold_packs(proxy)
    with daemon():
        assert begun.wait(30)
    release.set()
    assert stored_files(connect()) == {}
    with daemon() as running:
        running.stop()
    assert stored_files(connect()) == local_files(job)


def test_an_outage_shows_in_the_metrics_and_does_not_end_the_daemon(job, daemon, proxy, connect):
    port = free_port()
    with daemon("--deadline=1s", f"--metrics-port={port}") as running:
        listening = [each for each in psutil.Process(running.process.pid).net_connections() if each.status == "LISTEN"]
        assert [tuple(each.laddr) for each in listening] == [("127.0.0.1", port)]
        proxy.go_down()
        write(job, {"step-1.pt": weights(1)})
        wait_until(lambda: figures(port)["problems"])
        assert figures(port).items() >= {"pending_bytes": len(weights(1)), "errors_total": 1}.items()
        assert np.isnan(figures(port)["last_step_age_seconds"])
        proxy.recover()
        wait_until(lambda: "working again" in running.log)
        assert figures(port).items() >= {"pending_bytes": 0, "problems": 0}.items()
        assert np.isfinite(figures(port)["last_step_age_seconds"])
    assert stored_files(connect()) == local_files(job)


def test_it_catches_up_after_the_kernel_drops_events_and_after_the_directory_is_replaced(job, daemon, connect):
    store, limit = connect(), int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    write(job, {"a": b"", "b": b""})
    with daemon() as running:
        wait_until(lambda: stored_files(store))
        running.process.send_signal(signal.SIGSTOP)
        for turn in range(min(limit, 100_000) + 1):
            os.utime(job / "ab"[turn % 2])
        write(job, {"new/step-1.pt": weights(1)})
        running.process.send_signal(signal.SIGCONT)
        wait_until(lambda: "new/step-1.pt" in stored_files(store))
        job.rename(job.with_name("old"))
        write(job, {"step-2.pt": weights(2)})
        wait_until(lambda: "step-2.pt" in stored_files(store))


def test_it_works_on_a_network_filesystem_and_feeds_a_puller(daemon, mount, connect, tmp_path):
    """The kernel of the daemon's mount knows nothing of what is written through the other one."""
    port = free_port()
    theirs, ours = (mount(*flags, store=tmp_path / "shared") for flags in ([f"--metrics-port={port}"], []))
    with (
        daemon("--settle=0.3s", directory=ours.runs / "job"),
        daemon("--pull", "--step=latest", "--as=npz", directory=tmp_path / "evaluator") as puller,
    ):
        write(theirs.runs / "job", {"step-1.pt": weights(1)})
        wait_until((tmp_path / "evaluator/1").exists)
        puller.stop()
    assert stored_files(connect()) == {"step-1.pt": weights(1)}
    assert len(np.load(tmp_path / "evaluator/1/model.npz")["w"]) == 1000
    assert figures(port)["sent_bytes_total"] > 0
    assert "needs no sync" in ckptfs("sync", ours.runs, tmp_path / "shared", "--model=m", check=False).stderr
