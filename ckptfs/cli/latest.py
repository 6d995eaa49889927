"""`ckptfs latest`."""

import os
import sys

import click

from ckptfs import control
from ckptfs.cli import arguments, completion, text
from ckptfs.cli.access import Access
from ckptfs.cli.options import store_options


@click.command()
@arguments.store
@arguments.name("model", "MODEL", complete=completion.models)
@store_options
def latest(access: Access, store: str, model: str) -> None:
    """Print the path of the latest complete step.

    It is the path that the framework's own loader takes: below STORE if that is a mountpoint, else from runs/ on.
    Exits with 3 if the model has no complete step.
    """
    if place := control.locate(store):
        mountpoint = place[0] if place[1] else store
        path = os.path.join(mountpoint, "runs", *control.ask(mountpoint, "latest", *model.split("/")))
    else:
        from ckptfs.tree.contents import StoredContents
        from ckptfs.tree.models import Models

        with access.reading(store) as opened:
            path = os.path.join("runs", *Models(StoredContents(opened)).latest(opened.runs(), model))
    click.echo(text.printable(path) if sys.stdout.isatty() else os.fsencode(path))
