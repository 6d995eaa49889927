"""python examples/train_lightning.py STORE: Lightning saves to ckptfs:// with its own checkpoint callback."""

import os
import sys

import fsspec
import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import ckptfs

os.environ["CKPTFS_STORE"] = sys.argv[1]
LAST = "ckptfs://lightning-example/last.ckpt"


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, batch):
        return (self.layer(batch) - batch.sum(1, keepdim=True)).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)


callback = ModelCheckpoint("ckptfs://lightning-example", save_last=True)
quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
trainer = lightning.Trainer(max_epochs=3, callbacks=[callback], **quiet)
files, path = fsspec.url_to_fs(LAST)
batches = torch.utils.data.DataLoader(torch.randn(64, 8), batch_size=16)
trainer.fit(Regression(), batches, ckpt_path=LAST if files.exists(path) else None)

print(ckptfs.open(sys.argv[1], "lightning-example").steps())
