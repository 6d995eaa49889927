"""The `ckptfs` command group, and how errors become messages and exit codes."""

import atexit
import gc
import importlib
import os
import sys
from importlib.util import find_spec

import click

from ckptfs.cli import commands
from ckptfs.cli import completion as completion  # it mends the completion of bash, before any command is known
from ckptfs.cli.output.text import printable
from ckptfs.errors import CkptfsError


class _Commands(click.Group):
    """Finds the commands in commands/. A command in a module of its own name starts without importing the others."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        import pkgutil

        for module in pkgutil.iter_modules(commands.__path__):
            self._add(module.name)
        return super().list_commands(ctx)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name.isidentifier() and find_spec(f"{commands.__name__}.{cmd_name}"):
            self._add(cmd_name)
        if cmd_name not in self.commands:
            self.list_commands(ctx)
        return self.commands.get(cmd_name)

    def _add(self, module: str) -> None:
        for value in vars(importlib.import_module(f"{commands.__name__}.{module}")).values():
            if isinstance(value, click.Command) and value is not self:
                self.add_command(value)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="ckptfs")
def ckptfs() -> None:
    """An object store as a filesystem that understands ML checkpoints.

    STORE is s3://bucket/prefix or a local directory. Commands that only read also take a mountpoint, or a path in one.
    A model or a step may be named as in models/, or by its path in runs/.
    """


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start a thread for each core, and none is used
    atexit.register(gc.freeze)  # the last collection frees nothing that the exit does not
    try:
        ckptfs(prog_name="ckptfs")
    except CkptfsError as error:
        click.echo(f"ckptfs: {printable(str(error))}", err=True)
        sys.exit(error.exit_code)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        click.echo(printable(f"ckptfs: {where}{error.strerror or error}"), err=True)
        sys.exit(1)
