"""`ckptfs prune`, `pin` and `unpin`, and the retention options that `sync` has too."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import click

from ckptfs.cli import arguments, completion
from ckptfs.cli.access import Access
from ckptfs.cli.options import DURATION, json_option, single_option, store_options
from ckptfs.cli.output import text
from ckptfs.cli.output.tables import print_json, print_lines, print_table
from ckptfs.errors import UsageError
from ckptfs.operations.retention import Policy

_COUNT = click.IntRange(1)


def retention_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that make a Policy, which the command gets as `policy`."""

    @single_option("--keep-last", type=_COUNT, metavar="N", help="Keep the N highest complete steps.")
    @single_option("--keep-every", type=_COUNT, metavar="N", help="Keep one step every N steps.")
    @single_option("--keep-every-hours", type=float, metavar="H", help="Keep one step every H hours.")
    @single_option("--keep-best", type=_COUNT, metavar="K", help="Keep the best K by --metric and --mode.")
    @single_option("--metric", metavar="NAME", help="A number that the steps record, such as eval_loss.")
    @single_option("--mode", type=click.Choice(["min", "max"]), help="Whether the lowest or the highest is best.")
    @single_option("--keep-younger", type=DURATION, help="Keep the steps that were written within this time.")
    @functools.wraps(command)
    def with_policy(**others: Any) -> None:
        rules = {field.name: others.pop(field.name) for field in dataclasses.fields(Policy)}
        if len({rules[name] is None for name in ("keep_best", "metric", "mode")}) > 1:
            raise UsageError(
                "--keep-best, --metric and --mode go together, as in --keep-best 2 --metric loss --mode min"
            )
        command(policy=Policy(**{name: value for name, value in rules.items() if value is not None}), **others)

    return with_policy


@click.command()
@arguments.store
@arguments.name("model", "MODEL", complete=completion.models, required=True)
@retention_options
@click.option("--dry-run", is_flag=True, help="Print the plan and remove nothing.")
@json_option
@store_options
def prune(access: Access, policy: Policy, store: str, model: str, dry_run: bool, as_json: bool) -> None:
    """Remove the steps that no rule keeps.

    Rules count within each series of names, and each model below MODEL is pruned by itself. The latest step,
    pinned and named ones, and those that are being written always stay.
    """
    from ckptfs.operations import pruning
    from ckptfs.operations.view import view_of

    with access.reading(store) if dry_run else access.writing(store) as opened:
        view = view_of(opened)
        model = view.model(model)
        verdicts = pruning.plan(view.runs, view.models, model, policy, nested=True)
        if problem := pruning.metric_problem(verdicts, policy):
            raise UsageError(problem)
        if not dry_run:
            verdicts = pruning.carry_out(opened, view.models, model, policy, nested=True)
    print_lines(pruning.idle_rules(verdicts, policy), err=True)
    found = [
        {"step": f"{it.step.model}/{it.step.name}", "kept": bool(it.reason), "reason": it.reason} for it in verdicts
    ]
    if as_json:
        return print_json(found)
    rows = [[str(each["step"]), "keep" if each["kept"] else "remove", str(each["reason"])] for each in found]
    print_table("~STEP ACTION ~REASON", rows)
    count = sum(not verdict.reason for verdict in verdicts)
    click.echo(f"{'Would remove' if dry_run else 'Removed'} {count} of {text.count(len(verdicts), 'step')}.")


@click.command()
@arguments.store
@arguments.name("step", "MODEL/STEP", complete=completion.steps, required=True)
@store_options
def pin(access: Access, store: str, step: str) -> None:
    """Keep a step from being pruned, deleted or overwritten."""
    print_lines([f"Pinned {_set_pin(access, store, step, True)}."])


@click.command()
@arguments.store
@arguments.name("step", "MODEL/STEP", complete=completion.steps, required=True)
@store_options
def unpin(access: Access, store: str, step: str) -> None:
    """Take a step's pin off."""
    print_lines([f"Unpinned {_set_pin(access, store, step, False)}."])


def _set_pin(access: Access, store: str, name: str, pinned: bool) -> str:
    from ckptfs.operations.pruning import set_pin
    from ckptfs.operations.view import view_of

    with access.writing(store) as opened:
        view = view_of(opened)
        model, step = view.named_step(name)
        return f"{model}/{set_pin(opened, view.models, model, step, pinned).name}"
