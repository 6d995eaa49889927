"""`ckptfs explain`."""

import dataclasses

import click

from ckptfs.cli import arguments, completion
from ckptfs.cli.access import Access
from ckptfs.cli.options import json_option, store_options
from ckptfs.cli.output.tables import print_json, print_lines, print_table


@click.command()
@arguments.store
@arguments.name("model", "MODEL", complete=completion.models)
@json_option
@store_options
def explain(access: Access, store: str, model: str, as_json: bool) -> None:
    """Show what each file of a model is taken for, and why the latest step is what it is."""
    from ckptfs.operations.inspecting import explanation
    from ckptfs.operations.view import view_of

    with access.reading(store) as opened:
        found = explanation.explain(view_of(opened), model)
    if as_json:
        return print_json(dataclasses.asdict(found))
    rows = [[each.name, each.step or "", each.series or "", each.reading] for each in found.files]
    print_table("~FILE STEP ~SERIES READING", rows)
    print_lines([f"latest is {found.latest}: {found.reason}" if found.latest else f"no latest: {found.reason}"])
