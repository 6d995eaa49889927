"""`ckptfs export`."""

import dataclasses

import click

from ckptfs.cli import arguments, completion
from ckptfs.cli.access import Access
from ckptfs.cli.options import json_option, store_options
from ckptfs.cli.output import text
from ckptfs.cli.output.progress import progress
from ckptfs.cli.output.tables import print_json, print_lines


@click.command()
@arguments.store
@arguments.name("path", "PATH", complete=completion.mount_paths, required=True)
@click.argument("dest", shell_complete=completion.local_paths)
@click.option("--force", is_flag=True, help="Overwrite files that are at DEST.")
@json_option
@store_options
def export(access: Access, store: str, path: str, dest: str, force: bool, as_json: bool) -> None:
    """Copy files out of a store, as plain files or S3 objects.

    PATH is a file or a directory in runs/ or models/. A step stands for the files that were saved. DEST, a local path
    or s3://bucket/prefix, becomes its copy. A file goes into DEST if that is a directory or ends in a slash.
    """
    from ckptfs.operations.copying import exporting
    from ckptfs.operations.locating import in_mount
    from ckptfs.operations.view import view_of
    from ckptfs.system.paths import is_local

    # Beside a local store, the endpoint is DEST's.
    source = dataclasses.replace(access, endpoint=None) if is_local(store) and not is_local(dest) else access
    with source.reading(store) as opened, progress("Exporting") as advance:
        view = view_of(opened)
        done = exporting.export(
            view, in_mount(view, path), dest, endpoint=access.endpoint, overwrite=force, progress=advance
        )
    left_out = ["/".join(each) for each in done.left_out]
    if as_json:
        return print_json({"files": done.files, "size": done.size, "left_out": left_out})
    print_lines((f"Left out {each}: it is a link that leads to no file in the store" for each in left_out), err=True)
    print_lines([f"Exported {text.count(done.files, 'file')} ({text.size(done.size)}) to {dest}"])
