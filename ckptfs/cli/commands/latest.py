"""`ckptfs latest`."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ckptfs import control
from ckptfs.cli import arguments, completion
from ckptfs.cli.access import Access
from ckptfs.cli.options import store_options
from ckptfs.cli.output import text
from ckptfs.cli.output.tables import print_lines

if TYPE_CHECKING:
    from ckptfs.store.store import Store


@click.command()
@arguments.store
@arguments.name("model", "[MODEL]", complete=completion.models)
@store_options
def latest(access: Access, store: str, model: str) -> None:
    """Print the path of the step to resume from.

    It is the path that the framework's own loader takes: below STORE if that is a mountpoint or the step is plain files
    on this machine, else from runs/ on. A directory that holds the steps itself needs no MODEL.
    For DeepSpeed and Megatron it is a parent directory whose pointer file names the step.
    Newer steps that are passed over are named on the standard error. Exits with 3 if a job may start from nothing, and
    with 8 if the run has diverged or has files that may be checkpoints and none to resume from.
    """
    if place := control.locate(store):
        mountpoint = place[0] if place[1] else store
        names, passed_over = control.ask(mountpoint, "latest", *model.split("/"))
        path = os.path.join(mountpoint, _in_mount(names))
        _tell(*passed_over)
    else:
        with access.reading(store) as opened:
            path = _in_store(opened, store, model)
    click.echo(text.printable(path) if sys.stdout.isatty() else os.fsencode(path))


def _tell(*lines: str) -> None:
    print_lines((f"ckptfs: {line}" for line in lines), err=True)


def _in_store(opened: "Store", store: str, model: str) -> str:
    from rpds import HashTrieMap

    from ckptfs.catalog import file_names
    from ckptfs.catalog.contents import StoredContents
    from ckptfs.catalog.models import Models
    from ckptfs.cli import resume_directory
    from ckptfs.store.log.entries import Directory

    models, runs, url = Models(StoredContents(opened)), opened.runs(), opened.backend.url
    if model or opened.exists or not os.path.isabs(url):
        step = models.latest_step(runs, model, _tell)
        start = 0
    else:  # a numbered directory is a step only inside a model's
        name = os.path.basename(url)
        name = name if name and not file_names.is_temporary(name) else "model"
        step = models.latest_step(Directory(children=HashTrieMap({name: runs})), f"/runs/{name}", _tell)
        start = 1
    path = step.loader_path
    if not (os.path.isabs(url) and all(file.content.key for file in step.files.values())):
        return _in_mount(path[start:])
    local = store if os.path.isdir(store) else url
    if path[:1] == ("..",):
        return resume_directory.make(opened.cache_dir, os.path.join(local, *step.own_path[start:]), step.pointer_files)
    return str(Path(local, *path[start:]))


def _in_mount(from_runs: Sequence[str]) -> str:
    return os.path.normpath(os.path.join("runs", *from_runs))
