"""The group of commands, and how an error ends one."""

import importlib
import pkgutil
import sys

import click

from ckptfs.cli.text import printable
from ckptfs.errors import CkptfsError


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="ckptfs")
def ckptfs() -> None:
    """An object store as a filesystem that understands ML checkpoints.

    STORE is s3://bucket/prefix or a local directory. Commands that only read also take a mountpoint.
    """


# Every command that a module of this package defines belongs to the group.
for _module in pkgutil.iter_modules(sys.modules["ckptfs.cli"].__path__, "ckptfs.cli."):
    for _value in list(vars(importlib.import_module(_module.name)).values()):
        if isinstance(_value, click.Command) and _value is not ckptfs:
            ckptfs.add_command(_value)


def main() -> None:
    try:
        ckptfs(prog_name="ckptfs")
    except CkptfsError as error:
        click.echo(f"ckptfs: {printable(str(error))}", err=True)
        sys.exit(error.exit_code)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        click.echo(printable(f"ckptfs: {where}{error.strerror or error}"), err=True)
        sys.exit(1)
