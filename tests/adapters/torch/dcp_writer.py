"""One rank of a two-process distributed checkpoint: dcp_writer.py RANK DIRECTORY."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

rank, directory = int(sys.argv[1]), Path(sys.argv[2])
dist.init_process_group("gloo", init_method=(directory / "rendezvous").as_uri(), rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,))
grid = torch.arange(35.0).reshape(5, 7)
model = {
    "net.rows": distribute_tensor(grid, mesh, [Shard(0)]),
    "net.columns": distribute_tensor(grid.bfloat16(), mesh, [Shard(1)]),
    "net.uneven": distribute_tensor(grid[:1], mesh, [Shard(0)]),
    "net.replicated": distribute_tensor(grid, mesh, [Replicate()]),
    "net.count": torch.tensor(3),
}
optimizer = {"state": {"net.rows": {"exp_avg": model["net.rows"] * 2}}, "param_groups": [{"lr": 0.1}]}
dcp.save({"model": model, "optimizer": optimizer, "global_step": 40}, checkpoint_id=directory / "step")
torch.save(model, directory / f"rank{rank}.pt")
dist.destroy_process_group()
