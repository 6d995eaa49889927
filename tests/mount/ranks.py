"""Saves one distributed checkpoint, with a rank for each directory: ranks.py RENDEZVOUS INDEX DIRECTORY...

Prints INDEX, a step's index.json, as it is when every rank has written its file and the metadata is still to come.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

rendezvous, index, *directories = map(Path, sys.argv[1:])


class Writer(dcp.FileSystemWriter):
    def finish(self, metadata, results):
        print(index.read_text(), flush=True)
        super().finish(metadata, results)


def save(rank):
    dist.init_process_group("gloo", init_method=rendezvous.as_uri(), rank=rank, world_size=len(directories))
    mesh, grid = init_device_mesh("cpu", (len(directories),)), torch.arange(176.0).reshape(16, 11)
    model = {name: distribute_tensor(grid, mesh, [Shard(axis)]) for axis, name in enumerate(("rows", "columns"))}
    dcp.save({"model": model}, storage_writer=Writer(directories[rank]))
    dist.destroy_process_group()


torch.multiprocessing.start_processes(save, nprocs=len(directories), start_method="fork")
