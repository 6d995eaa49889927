"""Two ranks save a distributed checkpoint twice in each directory, and then rank 1 dies in a third save to the last."""

import os
import sys

import torch
import torch.distributed.checkpoint as dcp

rendezvous, *directories = sys.argv[1:]
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
rank = 0 if os.fork() else 1
torch.distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)


def save(directory, value):
    dcp.save({f"w{rank}": torch.full((1000,), float(value))}, checkpoint_id=directory)


for directory in directories:
    save(directory, 1)
    save(directory, 2)
if rank:
    dcp.FileSystemWriter.write_data = lambda *_: os._exit(0)
try:
    save(directories[-1], 3)
except RuntimeError:  # its peer is gone
    os.wait()
    os._exit(0)
sys.exit("the save did not fail")
