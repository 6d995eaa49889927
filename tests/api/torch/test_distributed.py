import os
import subprocess
import sys

import pytest

from tests.api.inspecting import download, step_of
from tests.servers import REPOSITORY


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_ranks_save_their_shards_and_another_world_size_loads_them(machine, tmp_path):
    import torch
    import torch.distributed.checkpoint as dcp

    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(
        [sys.executable, "-m", "tests.api.torch.ranks_job", tmp_path], cwd=REPOSITORY, env=environment, check=True
    )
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
