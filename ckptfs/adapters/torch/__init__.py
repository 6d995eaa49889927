"""The files of torch.save and torch.distributed.checkpoint."""
