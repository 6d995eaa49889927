"""python examples/train_torch.py STORE: trains, and carries on where it was when it is stopped and run again."""

import sys

import torch

import ckptfs

STEPS = 200

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Dropout(0.1), torch.nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

run = ckptfs.open(sys.argv[1], "torch-example")
state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "rng": ckptfs.Generators()}
with ckptfs.Checkpointer(run, every_steps=50, keep_last=2, **state) as checkpoints:
    for step in range(checkpoints.next_step, STEPS + 1):
        batch = torch.randn(16, 8)
        loss = (model(batch) - batch.sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        checkpoints.save(step, metadata={"loss": loss})

print(run.steps(), run.metadata(), run.tensor("3.bias"))
