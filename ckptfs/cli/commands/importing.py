"""`ckptfs import`."""

import dataclasses

import click

from ckptfs.cli import arguments, completion
from ckptfs.cli.access import Access
from ckptfs.cli.options import json_option, store_options
from ckptfs.cli.output import text
from ckptfs.cli.output.progress import progress
from ckptfs.cli.output.tables import print_json, print_lines


@click.command("import")
@arguments.store
@arguments.name("path", "[PATH]", complete=completion.mount_paths, default="runs")
@json_option
@store_options
def import_(access: Access, store: str, path: str, as_json: bool) -> None:
    """Copy the plain objects of a bucket into its store, where they take less space.

    PATH is a part of runs/. The objects stay, hidden, until `ckptfs gc --delete-hidden`. A mount reads
    them with no import.
    """
    from ckptfs.operations.copying.importing import import_objects
    from ckptfs.operations.locating import in_runs

    with access.writing(store) as opened, progress("Importing") as advance:
        done = import_objects(opened, in_runs(opened, path), advance)
    if as_json:
        return print_json(dataclasses.asdict(done))
    if not done.files:
        return print_lines([f"{path.strip('/')} has no plain objects: nothing to import."])
    summary = f"Imported {text.count(done.files, 'file')}: {text.size(done.size)} in {text.size(done.stored)}."
    print_lines([summary, "The plain objects are hidden now. `ckptfs gc --delete-hidden` deletes them."])
