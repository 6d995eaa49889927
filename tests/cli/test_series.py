"""`latest`, `prune`, `explain` and `config` on names that no rule settles."""

import shlex

import pytest

from tests.catalog.memory_runs import saved
from tests.cli.commands import run
from tests.mounting import ckptfs

PT = saved()


def save(user, *names, data=PT):
    for name in names:
        user.save({f"m/{name}": data})


def test_prune_keeps_names_in_doubt_and_prints_the_line_that_settles_them(user):
    save(user, *(f"{net}_{step}.pth" for step in (100, 200, 300) for net in "DG"))
    result = ckptfs("prune", user.store.backend.url, "m", "--keep-last", 1)
    assert "Removed 0 of 3 steps" in result.stdout
    run(user.capsys, *shlex.split(result.stderr.partition("If they do: ckptfs ")[2]))
    assert user.json("config")["steps.m"] == "G_{step}.pth|D_{step}.pth"
    assert "Removed 2 of 3 steps" in user.run("prune", "m", "--keep-last", 1)
    assert sorted(user.files()) == ["m/D_300.pth", "m/G_300.pth"]


def test_a_rule_that_finds_no_steps_says_so(user):
    save(user, "first.pt", "second.pt")
    assert "the rules apply to no step" in ckptfs("prune", user.store.backend.url, "m", "--keep-last", 1).stderr


def test_a_pattern_makes_steps_of_any_files_and_directories_on_a_running_mount(user, mount):
    save(user, "run_9/state.dat", "run_10/state.dat", "a-3x7.bin", "b-1x1.bin", "b-1x2.bin", data=b"unknown")
    here = mount(store=user.store.backend.url)
    assert ckptfs("latest", here.path, "m", check=False).returncode == 8
    user.run("config", "steps.m", "run_{step}")
    assert here.latest("m") == here.runs / "m/run_10"
    user.run("config", "steps.m", "*-{epoch}x{step}.bin")
    assert [each["step"] for each in user.json("prune", "m", "--keep-last", 1) if each["kept"]] == ["m/2", "m/7"]
    user.run("config", "steps.m", "--unset")
    assert "not set" in user.run("config", "steps.m", code=3)


def test_the_pattern_none_keeps_an_ensembles_names(user):
    save(user, "model_1.pt", "model_2.pt")
    assert [each["step"] for each in user.json("ls", "m")] == ["1", "2"]
    user.run("config", "steps.m", "none")
    assert [each["step"] for each in user.json("ls", "m")] == ["model_1", "model_2"]


@pytest.mark.parametrize("pattern", ["model.pt", "{stpe}.pt", "{step}_{step}", "a/{step}", "*a*a*a*{step}", "\udcff"])
def test_a_wrong_pattern_is_refused(user, pattern):
    assert "pattern" in user.run("config", "steps.m", pattern, code=2)


@pytest.mark.parametrize("where", ["store", "mount"])
def test_latest_names_what_it_passed_over_and_ls_marks_it(user, mount, where):
    save(user, "1/model.pt", "1/optimizer.pt", "2/model.pt")
    store = user.store.backend.url
    result = ckptfs("latest", mount(store=store).path if where == "mount" else store, "m")
    assert result.stdout.endswith("runs/m/1\n")
    assert result.stderr == "ckptfs: passed over m/2, which has nothing like optimizer.pt, which an earlier step has\n"
    assert "lacking" in user.run("ls", "m").splitlines()[2]


def test_explain_tells_what_each_file_is_taken_for(user):
    save(user, "epoch_0_step_900.pt", "epoch_1_step_100.pt", "model_3.pt", "old/step-1.pt", "x.pt.tmp")
    save(user, "epoch_1_step_100.json", "notes.md", "state.dat", data=b"{}")
    save(user, "epoch_1_step_400.pt", data=PT[:-30])
    user.link("m/last.pt", "epoch_1_step_100.pt")
    found = user.json("explain", "m")
    assert {each["name"]: (each["step"], each["reading"].split(";")[-1].strip()) for each in found["files"]} == {
        "epoch_0_step_900.pt": ("900", "is named as step 900 (with 0)"),
        "epoch_1_step_100.pt": ("100", "is named as step 100 (with 1)"),
        "epoch_1_step_100.json": ("100", "goes with epoch_1_step_100.pt"),
        "epoch_1_step_400.pt": ("400", "is incomplete: epoch_1_step_400.pt is cut short"),
        "model_3.pt": ("3", "is named as number 3, which may not count steps"),
        "last.pt": (None, "is a link to step 100"),
        "notes.md": (None, "is no checkpoint"),
        "old": (None, "is a model of its own, or holds some"),
        "state.dat": (None, "is in no format that ckptfs knows, and may be a checkpoint"),
        "x.pt.tmp": (None, "has a writer's temporary name"),
    }
    assert user.run("explain", "m").endswith("latest is 100: it has a counter\n")


def test_explain_takes_a_directory_that_is_no_model(user):
    save(user, "state.dat", data=b"unknown")
    assert "no latest: 'm' has no step that ckptfs knows" in user.run("explain", "m")
    assert "there is no model" in user.run("explain", "other", code=3)


@pytest.mark.parametrize("name", ["step{0}_lr0.00{0}.pt", "2025-03-04_10-1{0}_epoch{0}.pt", "step{0}_3fa9c{0}b.pt"])
def test_prune_prints_the_line_that_joins_names_with_a_changing_label(user, name):
    save(user, *(name.format(step) for step in (1, 2, 3)))
    result = ckptfs("prune", user.store.backend.url, "m", "--keep-last", 1)
    assert "Removed 0 of 3 steps" in result.stdout
    run(user.capsys, *shlex.split(result.stderr.partition("If they are one: ckptfs ")[2]))
    assert "Removed 2 of 3 steps" in user.run("prune", "m", "--keep-last", 1)


def test_one_weight_that_goes_nan_in_an_overwritten_file_is_a_divergence(user):
    for value in (1.0, float("nan"), float("nan")):
        save(user, "last.pt", data=saved(a=value, b=1.0, c=1.0))
    assert "m/last has diverged: model/a" in user.run("latest", "m", code=8)


def test_a_pull_of_the_latest_step_fails_beside_steps_that_were_set_aside(user, tmp_path):
    save(user, "step-1.pt", "step-2.pt")
    pull = ["sync", tmp_path / "out", user.store.backend.url, "--model", "m", "--pull", "--once", "--step", "latest"]
    ckptfs(*pull)
    user.run("rewind", "m/1")
    result = ckptfs(*pull, check=False)
    assert result.returncode == 2 and "step-2.pt: a rewind has set it aside" in result.stderr
    (tmp_path / "out/step-2.pt").unlink()
    ckptfs(*pull)
