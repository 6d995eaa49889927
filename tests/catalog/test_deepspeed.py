"""Steps that DeepSpeed itself saves and loads."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.catalog.memory_runs import Runs
from tests.mounting import ckptfs


def run_job(home, *arguments):
    """What rank 0 printed."""
    script = Path(__file__).with_name("deepspeed_job.py")
    commands = [[sys.executable, script, str(rank), home / "rendezvous", *arguments] for rank in (0, 1)]
    ranks = [subprocess.Popen(each, stdout=subprocess.PIPE, text=True, cwd=home) for each in commands]
    try:
        printed = [rank.communicate(timeout=150)[0] for rank in ranks]
        assert [rank.returncode for rank in ranks] == [0, 0]
        return printed[0]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    home = tmp_path_factory.mktemp("deepspeed")
    run_job(home, "save", home)
    return home


def states(runs):
    return [(step.complete, step.complete and step.is_marked) for step in runs.models.steps(runs.tree, "m")]


@pytest.mark.parametrize("stage", [0, 1, 3])
@pytest.mark.parametrize("pointer", [None, b"", b"global_step1", b"global_step3"])
def test_a_step_is_complete_with_the_files_of_every_rank_whatever_the_pointer_says(saves, stage, pointer):
    runs = Runs()
    runs.add(saves / f"unnamed{stage}", "m")
    runs.put("m/latest", pointer)
    assert states(runs) == [(True, True)] * 3
    assert all(step.has_optimizer and not step.mixed for step in runs.models.steps(runs.tree, "m"))
    files = sorted((saves / f"unnamed{stage}/global_step3").glob("*.pt"))
    assert len(files) == {0: 1, 1: 3, 3: 4}[stage]
    for file in files if stage else ():
        runs.put(f"m/global_step3/{file.name}", None)
        assert runs.index("m/3")["incomplete"][0].endswith("_states.pt is missing")
        assert runs.node("m/latest").target == "2"
        runs.put(f"m/global_step3/{file.name}", file.read_bytes())


def test_an_old_step_whose_optimizer_was_deleted_stays_complete_but_the_newest_does_not(saves):
    runs = Runs()
    runs.add(saves / "zero1", "m")
    for step, rank in (1, 0), (1, 1), (3, 0), (3, 1):
        runs.put(f"m/global_step{step}/zero_pp_rank_{rank}_mp_rank_00_optim_states.pt", None)
    assert states(runs) == [(True, False), (True, True), (False, False)]


def test_the_ranks_count_inside_a_trainers_step_which_is_loaded_by_its_own_path(saves):
    runs = Runs({"m/checkpoint-3/trainer_state.json": b"{}", "m/checkpoint-3/latest": b"global_step3"})
    runs.add(saves / "zero1/global_step3", "m/checkpoint-3/global_step3")
    assert (runs.latest("m"), "resume" in runs.ls("m/3")) == ("m/checkpoint-3", False)
    lost = "global_step3/zero_pp_rank_1_mp_rank_00_optim_states.pt"
    runs.put(f"m/checkpoint-3/{lost}", None)
    assert runs.index("m/3")["incomplete"] == [f"{lost} is missing"]


def test_a_tag_with_no_number_is_a_step(saves):
    runs = Runs({"m/latest": b"global_step1"})
    runs.add(saves / "zero1/global_step1", "m/global_step1")
    runs.add(saves / "zero1/global_step2", "m/final")
    assert (runs.steps(), runs.latest("m")) == (["m/1", "m/final"], "../models/m/final/resume")
    assert runs.read("m/final/resume/latest") == b"final"


def test_deepspeed_loads_the_very_step_that_latest_prints(saves, mount, tmp_path):
    mounted, local, pulled = mount(store=tmp_path / "store"), tmp_path / "local", tmp_path / "pulled"
    shutil.copytree(saves / "zero1", mounted.runs / "whole")
    shutil.copytree(saves / "unnamed1", mounted.runs / "unnamed")
    shutil.copytree(saves / "zero1", local)
    (local / "global_step3/zero_pp_rank_1_mp_rank_00_optim_states.pt").unlink()
    shutil.copytree(local, mounted.runs / "team/broken")
    mounted.flush()
    ckptfs("sync", pulled, mounted.store, "--model=team/broken", "--pull", "--once")
    printed = [mounted.latest(model) for model in ("whole", "unnamed", "team/broken")]
    printed += [Path(ckptfs("latest", directory).stdout.rstrip("\n")) for directory in (pulled, local)]
    derived = [mounted.models / f"{step}/resume" for step in ("unnamed/3", "team/broken/2")]
    assert printed[:4] == [mounted.runs / "whole", *derived, pulled]
    assert ckptfs("latest", mounted.store, "unnamed").stdout == "models/unnamed/3/resume\n"
    assert re.findall(r"resumed at (\d+)", run_job(tmp_path, "load", *printed)) == ["3", "3", "2", "2", "2"]
