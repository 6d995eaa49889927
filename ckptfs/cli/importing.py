"""`ckptfs import`."""

import dataclasses

import click

from ckptfs.cli import completion, text
from ckptfs.cli.options import Access, store_options
from ckptfs.cli.progress import progress
from ckptfs.cli.tables import json_option, print_json, print_lines


@click.command("import")
@completion.store_argument
@click.argument("path", default="runs", shell_complete=completion.mount_paths)
@json_option
@store_options
def import_(access: Access, store: str, path: str, as_json: bool) -> None:
    """Copy the plain objects of a bucket into its store, where they take less space.

    PATH is as in the mount: runs/... The objects stay, hidden, until `ckptfs gc --delete-hidden`. A mount reads
    them with no import.
    """
    from ckptfs.tree.importing import import_objects
    from ckptfs.tree.view import RUNS, mount_path

    below = mount_path(path, (RUNS,))[1:]
    with access.writing(store) as opened, progress("Importing") as advance:
        done = import_objects(opened, below, advance)
    if as_json:
        return print_json(dataclasses.asdict(done))
    if not done.files:
        return print_lines([f"{path} has no plain objects: nothing to import."])
    summary = (
        f"Imported {done.files:,} file{'s' * (done.files != 1)}: {text.size(done.size)} in {text.size(done.stored)}."
    )
    print_lines([summary, "The plain objects are hidden now. `ckptfs gc --delete-hidden` deletes them."])
