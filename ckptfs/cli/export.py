"""`ckptfs export`."""

import click

from ckptfs.cli import completion, text
from ckptfs.cli.options import Access, store_options
from ckptfs.cli.progress import progress
from ckptfs.cli.tables import json_option, print_json, print_lines


@click.command()
@completion.store_argument
@click.argument("path", shell_complete=completion.mount_paths)
@click.argument("dest", shell_complete=completion.local_paths)
@click.option("--force", is_flag=True, help="Overwrite files that are at DEST.")
@json_option
@store_options
def export(access: Access, store: str, path: str, dest: str, force: bool, as_json: bool) -> None:
    """Copy files out of a store, as plain files or S3 objects.

    PATH is a file or a directory as in the mount: runs/... or models/... DEST, a local path or s3://bucket/prefix,
    becomes its copy. A file goes into DEST if that is a directory or ends in a slash.
    """
    from ckptfs.tree import exporting
    from ckptfs.tree.view import mount_path, view_of

    names = mount_path(path)
    with access.reading(store) as opened, progress("Exporting") as advance:
        done = exporting.export(
            view_of(opened), names, dest, endpoint=access.endpoint, overwrite=force, progress=advance
        )
    left_out = ["/".join(each) for each in done.left_out]
    if as_json:
        return print_json({"files": done.files, "size": done.size, "left_out": left_out})
    print_lines((f"Left out {each}: it is a link that leads to no file in the store" for each in left_out), err=True)
    print_lines([f"Exported {done.files:,} file{'s' * (done.files != 1)} ({text.size(done.size)}) to {dest}"])
