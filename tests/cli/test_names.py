"""Every command reads a model, a step or a path in the same ways."""

import json
import os

import pytest

from tests.catalog.memory_runs import saved
from tests.cli.commands import User, run

FILES = {f"team/m/step-{n}.pt": saved(w=n) for n in (1, 2)}


def shown_step(user, name):
    found = user.json("show", name)
    return f"{found['model']}/{found['step']}"


def logged(user, name):
    return sorted(each["path"].removeprefix("runs/") for each in user.json("log", name))


@pytest.mark.parametrize("name", ["team/m", "team/m/", "runs/team/m", "models/team/m/", "./runs/team//m", "/team/m"])
def test_each_command_takes_each_spelling_of_a_model(user, tmp_path, name):
    user.save(FILES)
    assert user.run("latest", name) == user.run("latest", f"{name}/latest") == "runs/team/m/step-2.pt\n"
    assert len(user.json("ls", name)) == len(user.json("plot", name)["steps"]) == 2
    assert user.json("du", name)["models"][0]["model"] == "team/m"
    assert shown_step(user, name) == "team/m/2" and user.json("diff", f"{name}/1", name)["changed"] == 1
    assert logged(user, name) == list(FILES) and logged(user, f"{name}/1") == ["team/m/step-1.pt"]
    assert "nothing to import" in user.run("import", name)
    user.run("export", f"{name}/1", tmp_path / "out")
    assert os.listdir(tmp_path / "out") == ["step-1.pt"]
    assert "Removed 1 of 2" in user.run("prune", name, "--keep-last=1")
    assert "Restored runs/team/m/step-1.pt" in user.run("restore", f"{name}/1")
    user.remove("team")
    user.run("restore", name)
    assert user.files() == FILES
    assert user.run("pin", f"{name}/latest") == "Pinned team/m/2.\n"


def test_a_path_in_runs_names_the_step_that_owns_it(user):
    user.save({**FILES, "top.pt": saved(), "d/checkpoint-5/a/model.pt": saved(), "d/latest/1.pt": saved()})
    user.save({"tf/ckpt-3.index": b"", "tf/ckpt-3.data-00000-of-00001": b""})
    user.link("team/m/last.pt", "step-1.pt")
    for name, step in [
        ("runs/team/m/step-1.pt", "team/m/1"),
        ("team/m/last.pt", "team/m/1"),
        ("runs/top.pt", "_/top"),
        ("runs/d/checkpoint-5/a/model.pt", "d/5"),
        ("runs/tf/ckpt-3", "tf/3"),
        ("runs/d/latest", "d/latest_/1"),
        ("models/d/latest", "d/5"),
    ]:
        assert shown_step(user, name) == step
    user.run("show", "runs/d/checkpoint-5/absent", code=3)
    assert "is several files" in user.run("log", "tf/3", code=2)
    assert "is a step: name its model, 'team/m'" in user.run("prune", "runs/team/m/step-1.pt", code=2)
    for name in ("", "runs/", "models"):
        assert "name a model" in user.run("prune", name, "--keep-last=1", code=2)


def test_a_name_with_two_meanings_is_refused(user, tmp_path):
    user.save({"models/a/1.pt": saved(), "runs/b/1.pt": saved()})
    assert [shown_step(user, name) for name in ("models/a", "runs/b")] == ["models/a/1", "runs/b/1"]
    assert [each["model"] for each in user.json("ls", "models")] == ["models/a"]
    user.save({"b/2.pt": saved(), "b/latest": b"2"})
    assert "write /runs/b or /runs/runs/b" in user.run("prune", "runs/b", "--keep-last=1", code=2)
    assert [shown_step(user, name) for name in ("b", "/runs/b", "/runs/runs/b")] == ["b/2", "b/2", "runs/b/1"]
    assert logged(user, "runs/b") == ["b/2.pt", "b/latest"]
    assert "write models/b/latest or runs/b/latest" in user.run("export", "b/latest", tmp_path / "out", code=2)


def test_sync_reads_its_model_as_the_others_do(user, tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/step-1.pt").write_bytes(saved())
    user.save({"models/old/notes": b"x"})
    for name in ("runs/a", "models/b/", "models/old"):
        run(user.capsys, "sync", tmp_path / "job", user.store.backend.url, "--once", "--model", name)
    assert [each["model"] for each in user.json("ls")] == ["a", "b", "models/old"]


def test_a_local_path_names_what_is_there_in_a_directory_of_checkpoints(user, tmp_path):
    (tmp_path / "store/m").mkdir(parents=True)
    (tmp_path / "store/m/step-1.pt").write_bytes(saved())
    assert shown_step(user, tmp_path / "store/m/step-1.pt") == "m/1"


def test_a_path_in_a_mount_names_the_store_or_a_part_of_it(user, mount, connect, capsys, tmp_path, monkeypatch):
    user.save(FILES)
    user.link("team/m/last.pt", "step-1.pt")
    mounted, store = mount(store=user.store.backend.url), user.store.backend.url
    monkeypatch.chdir(mounted.home)
    assert json.loads(run(capsys, "status", "mnt/runs", "--json"))["store"] == store
    run(capsys, "flush", "mnt/runs/team")
    assert "name its mountpoint" in run(capsys, "unmount", "mnt/runs", code=7)
    for arguments in (
        ["mnt", "mnt/runs/team/m"],
        ["mnt/runs", "team/m"],
        ["mnt/models/team/m"],
        ["mnt/", "runs/team/m"],
    ):
        path = run(capsys, "latest", *arguments).rstrip()
        assert os.path.abspath(path) == str(mounted.runs / "team/m/step-2.pt")
        assert run(capsys, "log", *arguments).count("runs/team/m/") == 2
    assert json.loads(run(capsys, "show", path, "--json"))["step"] == "2"
    assert "such as mnt/models/team/m/latest" in run(capsys, "convert", "mnt/models/team", "a.npz", code=2)
    other = User(connect(str(tmp_path / "other")), capsys)
    other.save(FILES)
    assert f"is in a mount of {store}" in other.run("prune", "mnt/runs/team/m", "--keep-last=1", code=2)
    monkeypatch.chdir(mounted.runs / "team")
    assert user.run("pin", "./m/last.pt") == user.run("pin", "team/m/1") == "Pinned team/m/1.\n"
    assert run(capsys, "ls", ".").splitlines()[1].startswith("team/m ")
