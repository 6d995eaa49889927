"""`ckptfs verify`."""

import dataclasses
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from ckptfs.cli import arguments
from ckptfs.cli.access import Access
from ckptfs.cli.options import store_options
from ckptfs.cli.output import text, times
from ckptfs.cli.output.progress import progress
from ckptfs.cli.output.tables import print_lines
from ckptfs.errors import Damaged

if TYPE_CHECKING:
    from ckptfs.store.log.replay import Break
    from ckptfs.store.store import Store
    from ckptfs.store.verification import Findings


@click.command()
@arguments.store
@click.option("--repair", is_flag=True, help="Go on without the commits that are lost. It deletes nothing.")
@store_options
def verify(access: Access, store: str, repair: bool) -> None:
    """Check every stored byte and the whole log, and name what is damaged.

    Saving the same data again heals a file. Exits with 5 if anything is damaged.
    """
    from ckptfs.operations.inspecting.damage import damaged_steps
    from ckptfs.store import verification

    with access.writing(store) if repair else access.reading(store) as opened:
        with progress("Verifying") as advance:
            found = verification.verify(opened, advance)
        print_lines(line for each in found.breaks for line in _described(each, opened.log.replay.snapshot))
        if repair and found.breaks:
            found = _repaired(opened, found)
        if repair and found.snapshots:
            found = _with_new_index(opened, found)
        steps = damaged_steps(opened, found.files)
        has_external = opened.external.probe()
    lines = [
        *(f"damaged file: runs/{'/'.join(path)}" for path in found.files),
        *(f"damaged step: models/{step}" for step in steps),
        *(f"damaged earlier version: runs/{'/'.join(path)}" for path in found.earlier),
        *(f"damaged metadata: {key}" for key in found.snapshots),
    ]
    print_lines(lines)
    if found.breaks:
        raise Damaged("the log is damaged: bring those objects back from a backup, or add --repair to go on without")
    if lines:
        cure = "save the same data again to heal it, or delete the files" if found.files else "see docs/failures.md"
        raise Damaged(f"the store is damaged: {found.unrecorded or cure}")
    click.echo(f"Checked {text.size(found.checked_bytes)}; every file is whole.")
    if has_external:
        click.echo("Plain objects have no hash in ckptfs, and were not checked.")


def _described(lost: "Break", snapshot: int) -> Iterator[str]:
    yield f"damaged metadata: {lost}"
    outline = lost.outline
    if lost.last <= snapshot:
        yield "  a later snapshot stands in for it"
    elif outline and outline.author:
        yield f"  commit {lost.last} was made by {outline.author} at {times.exact(int(outline.time * 1000))}"
        yield from (f"  lost change: runs/{os.fsdecode(path)}" for path in outline.paths)
        if outline.more_paths:
            yield f"  lost changes: {text.count(outline.more_paths, 'more path')}"
    if lost.last > snapshot and (lost.first < lost.last or not (outline and outline.author)):
        yield f"  nothing tells what {'the others' if outline and outline.author else 'it'} changed"


def _repaired(store: "Store", found: "Findings") -> "Findings":
    from ckptfs.store.log.settings import grace_of
    from ckptfs.store.repair import repair
    from ckptfs.store.verification import incomplete_files

    repair(store, found.breaks)
    grace = times.duration(grace_of(store.log.state.settings))
    click.echo(f"Repaired the log: the store takes saves again. Nothing is collected for {grace}.")
    files, earlier = incomplete_files(store)
    return dataclasses.replace(found, files=files, earlier=earlier, breaks=[], unrecorded="")


def _with_new_index(store: "Store", found: "Findings") -> "Findings":
    from ckptfs.store.repair import repair_index

    if mended := repair_index(store):
        click.echo(f"Made the index of chunks again from the log, in place of {text.count(len(mended), 'segment')}.")
    return dataclasses.replace(found, snapshots=[key for key in found.snapshots if key not in mended])
