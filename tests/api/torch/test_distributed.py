import os
import subprocess
import sys

import pytest

from tests.api.inspecting import download, step_of
from tests.servers import REPOSITORY


def run_job(name, directory):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", f"tests.api.torch.{name}", directory]
    subprocess.run(command, cwd=REPOSITORY, env=environment, check=True)


def test_ranks_share_one_commit_and_one_fetch_and_notice_a_lost_rank(tmp_path):
    run_job("team_job", tmp_path)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_ranks_save_their_shards_and_another_world_size_loads_them(machine, tmp_path):
    import torch
    import torch.distributed.checkpoint as dcp

    run_job("ranks_job", tmp_path)
    run, expected = machine("fsdp"), torch.load(tmp_path / "fsdp-0.pt")
    step = step_of(run, 2)
    assert {"model/__0_0.distcp", "model/__1_0.distcp"} <= step.files.keys()
    assert (list(step.arrays()), step.metadata["epoch"]) == (["0.weight", "0.bias", "2.weight", "2.bias"], 1)
    assert list(step_of(machine("replicas"), 1).arrays("ranks")) == ["1.model.1.running_mean"]
    assert "ranks" not in step_of(machine("replicas"), 2).grouping.groups
    assert "0.weight" not in step_of(machine("split"), 1).arrays()

    def plain():
        return torch.nn.Sequential(torch.nn.Linear(6, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1))

    ours, theirs = plain(), plain()
    run.load(model=ours)
    dcp.load({"model": theirs.state_dict()}, checkpoint_id=download(run, "again/step-1", tmp_path / "copy"))
    assert all(map(torch.equal, ours.parameters(), expected))
    assert all(map(torch.equal, theirs.parameters(), torch.load(tmp_path / "again-0.pt")))
