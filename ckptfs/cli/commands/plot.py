"""`ckptfs plot`."""

import dataclasses

import click

from ckptfs.cli import arguments, completion
from ckptfs.cli.access import Access
from ckptfs.cli.options import json_option, single_option, store_options
from ckptfs.cli.output import descriptions, heat_map, text
from ckptfs.cli.output.progress import progress
from ckptfs.cli.output.tables import print_json, print_lines
from ckptfs.errors import NotFound, UsageError


@click.command()
@arguments.store
@arguments.name("model", "MODEL", complete=completion.models)
@single_option("-o", "--output", type=click.Path(dir_okay=False), help="The picture: a .png, .svg or .pdf file.")
@descriptions.layer_options("the model")
@json_option
@store_options
def plot(
    access: Access,
    store: str,
    model: str,
    output: str | None,
    group: str | None,
    layers: tuple[str, ...],
    as_json: bool,
) -> None:
    """Draw a heat map of how far each layer moved from step to step.

    Layers with a NaN or an infinity are marked. With --json, the numbers are printed and -o may be left out.
    """
    from ckptfs.adapters.layout import MODEL
    from ckptfs.operations.inspecting.comparison import movement
    from ckptfs.operations.inspecting.layers import layers_of
    from ckptfs.operations.view import view_of

    if not (output or as_json):
        raise UsageError("name the picture with -o, as in -o moves.png")
    if output:
        heat_map.check(output)
    with access.reading(store) as opened:
        view = view_of(opened)
        model, group = view.model(model), MODEL if group is None else group
        steps = view.models.steps(view.runs, model)
        numbered = [step for step in steps if step.number is not None]
        steps = numbered if len(numbered) > 1 else sorted(steps, key=descriptions.saved_ms)
        for step in steps:
            descriptions.warn_of_gaps(step)
        chosen = {
            step.name: each for step, each in zip(steps, layers_of(view, steps, group, layers), strict=True) if each
        }
        if len(chosen) < 2:
            raise NotFound(f"a plot needs two steps with these layers, and {model!r} has {len(chosen)}")
        with progress("Comparing") as advance:
            moves = {name: row for (_, name), row in movement(list(chosen.values()), advance).items()}
    if output:
        heat_map.save(heat_map.draw(model if group == MODEL else f"{model}, {group}", list(chosen), moves), output)
    if as_json:
        rows = {name: [move and dataclasses.asdict(move) for move in row] for name, row in moves.items()}
        return print_json({"model": model, "group": group, "steps": list(chosen), "layers": rows})
    print_lines([f"Drew {text.count(len(moves), 'layer')} over {len(chosen):,} steps in {output}"])
    for column, name in enumerate(chosen):
        if bad := [layer for layer, row in moves.items() if (move := row[column]) and (move.nan or move.inf)]:
            more = f" and {len(bad) - 1:,} more" if bad[1:] else ""
            return print_lines([f"The first NaN or Inf is at step {name}, in {bad[0]}{more}"])
