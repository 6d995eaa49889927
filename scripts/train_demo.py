"""Trains a small network and saves it with plain torch calls. Nothing here knows of ckptfs."""

import sys
from pathlib import Path

import torch

directory = Path(sys.argv[1])
directory.mkdir(parents=True, exist_ok=True)
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(1, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
inputs = torch.linspace(-3, 3, 256)[:, None]

for step in range(1, 301):
    loss = torch.nn.functional.mse_loss(model(inputs), inputs.sin())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 100 == 0:
        path = directory / f"step-{step}.pt"
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
        print(f"loss {loss.item():.5f}, saved {path}")
