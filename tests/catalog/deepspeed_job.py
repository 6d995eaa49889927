"""One of two ranks of DeepSpeed, on the CPU: `python deepspeed_job.py RANK RENDEZVOUS save|load DIRECTORY...`."""

import os
import sys

rank, rendezvous, action, *directories = sys.argv[1:]
os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2")
os.environ.update(MASTER_ADDR="127.0.0.1", TORCH_COMPILE_DISABLE="1")

import deepspeed  # noqa: E402
import torch  # noqa: E402

deepspeed.ops.__compatible_ops__.clear()  # or it compiles optional speed-ups, for minutes
torch.distributed.init_process_group("gloo", f"file://{rendezvous}", rank=int(rank), world_size=2)


def new_engine(stage):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4)
    sizes = dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size"], 100)
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage, **sizes}}
    return deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=config)[0]


if action == "save":
    for stage in 0, 1, 3:
        engine = new_engine(stage)
        for _ in range(3):
            engine.backward(engine(torch.ones(1, 4)).square().sum())
            engine.step()
            engine.save_checkpoint(f"{directories[0]}/zero{stage}")
            engine.save_checkpoint(f"{directories[0]}/unnamed{stage}", save_latest=False)
else:
    for directory in directories:
        engine = new_engine(1)
        engine.load_checkpoint(directory)
        print("resumed at", engine.global_steps)
torch.distributed.destroy_process_group()
