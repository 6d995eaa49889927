"""`ckptfs rewind`, `fork` and `rm`."""

import dataclasses
import os
from typing import TYPE_CHECKING

import click

from ckptfs.cli import arguments, completion
from ckptfs.cli.access import Access
from ckptfs.cli.options import json_option, store_options
from ckptfs.cli.output import text, times
from ckptfs.cli.output.tables import print_json, print_lines
from ckptfs.errors import UsageError

if TYPE_CHECKING:
    from ckptfs.operations.view import View

_LISTED = 8


@click.command()
@arguments.store
@arguments.name("step", "MODEL/STEP", complete=completion.steps, required=True)
@json_option
@store_options
def rewind(access: Access, store: str, step: str, as_json: bool) -> None:
    """Make an earlier step the one that jobs resume from.

    The later steps move to a model of their own, MODEL.rewound-1. Nothing is deleted. Stop the job first.
    """
    from ckptfs.operations.rollback import rewinding
    from ckptfs.operations.view import view_of

    with access.writing(store) as opened:
        view = view_of(opened)
        done = rewinding.rewind(opened, view.models, *view.named_step(step))
    if as_json:
        return print_json(dataclasses.asdict(done))
    if done.steps:
        moved = f"Moved {text.count(len(done.steps), 'step')} to {done.set_aside}: {_listed(done.steps)}."
    else:
        moved = f"Moved {_listed(done.moved)} to {done.set_aside}." if done.moved else "No step is later."
    print_lines([moved, *(f"Rewrote {path}." for path in done.pointers), f"{done.latest} is the latest."])


@click.command()
@arguments.store
@arguments.name("step", "MODEL/STEP", complete=completion.steps, required=True)
@arguments.name("new_model", "NEW_MODEL", complete=completion.models, required=True)
@json_option
@store_options
def fork(access: Access, store: str, step: str, new_model: str, as_json: bool) -> None:
    """Start a new model at a step of another.

    No data moves, and neither model depends on the other afterwards.
    """
    from ckptfs.operations.locating import model_directory
    from ckptfs.operations.rollback import forking
    from ckptfs.operations.view import view_of

    with access.writing(store) as opened:
        view = view_of(opened)
        done = forking.fork(opened, view.models, *view.named_step(step), model_directory(opened, new_model))
    if as_json:
        return print_json(dataclasses.asdict(done))
    print_lines([f"Forked {done.source} as {done.latest}."])


@click.command()
@arguments.store
@arguments.name("name", "MODEL[/STEP]", complete=completion.steps, required=True)
@json_option
@store_options
def rm(access: Access, store: str, name: str, as_json: bool) -> None:
    """Remove a step, or a model with all that is in its directory.

    Pinned steps are refused. `ckptfs restore` undoes it, until the store's grace period is over.
    """
    from ckptfs.catalog.lookup import shown
    from ckptfs.operations.rollback import removing
    from ckptfs.operations.view import view_of

    with access.writing(store) as opened:
        view = view_of(opened)
        model, step = view.named(name)
        if step:
            _refuse_part_of_step(view, name)
            done = removing.remove_step(opened, view.models, model, step)
        else:
            done = removing.remove_model(opened, view.models, view.model(name))
    paths, pointers = [shown(path) for path in done.paths], [shown(path) for path in done.pointers]
    undo = view.contents.command("restore", os.path.commonpath(paths), "--at", times.exact(done.before))
    if as_json:
        return print_json({"steps": done.steps, "removed": paths, "pointers": pointers, "undo": undo})
    removed = f"Removed {text.count(len(done.steps), 'step')}: {_listed(paths)}."
    print_lines([removed, *(f"{path} no longer names it." for path in pointers), f"To undo: {undo}"])


def _refuse_part_of_step(view: "View", name: str) -> None:
    """Other commands take any file of a step for the step. Here that would remove more than was named."""
    from ckptfs.catalog.lookup import readings

    step = view.step(name)
    for typed in readings(name):
        if len(step.files) > 1 and any(typed.path[: len(path)] == path != typed.path for path in step.paths):
            raise UsageError(f"{name!r} is only a part of a step: to remove all of it, name {step.model}/{step.name}")


def _listed(names: list[str]) -> str:
    return ", ".join(names if len(names) <= _LISTED else [*names[: _LISTED - 2], "...", names[-1]])
