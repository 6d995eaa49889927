"""The `ckptfs` command. Each command imports what it needs when it runs, so that `--help` is quick."""

from ckptfs.cli.main import main

__all__ = ["main"]
