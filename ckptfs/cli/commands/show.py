"""`ckptfs show`."""

import dataclasses
import math
from typing import Any

import click

from ckptfs.cli import arguments, completion
from ckptfs.cli.access import Access
from ckptfs.cli.options import json_option, store_options
from ckptfs.cli.output import descriptions, text, times
from ckptfs.cli.output.progress import progress
from ckptfs.cli.output.tables import print_json, print_lines, print_table


@click.command()
@arguments.store
@arguments.name("name", "MODEL[/STEP]", complete=completion.steps)
@click.option("--stats", is_flag=True, help="Read the tensors: mean, deviation, range, and counts of NaN and Inf.")
@descriptions.layer_options("the model, if there is one")
@json_option
@store_options
def show(
    access: Access, store: str, name: str, stats: bool, group: str | None, layers: tuple[str, ...], as_json: bool
) -> None:
    """Show a step's layers, shapes, dtypes and parameter counts.

    MODEL alone means its latest step. No tensor is read without --stats.
    """
    from ckptfs.adapters.arrays import nbytes
    from ckptfs.adapters.layout import MODEL
    from ckptfs.operations.inspecting.layers import layers_of, measure_all
    from ckptfs.operations.inspecting.statistics import statistics
    from ckptfs.operations.view import view_of

    with access.reading(store) as opened:
        view = view_of(opened)
        step = view.step(name)
        (chosen,) = layers_of(view, [step], MODEL if group is None and step.grouping.model else group, layers)
        tensors: list[dict[str, Any]] = [
            {"group": key[0], "name": key[1], "dtype": layer.tensor.dtype, "shape": layer.tensor.shape}
            for key, layer in chosen.items()
        ]
        if stats:
            arrays = [layer.array for layer in chosen.values()]
            with progress("Reading") as advance:
                measured = measure_all(statistics, arrays, map(nbytes, arrays), advance)
            tensors = [each | dataclasses.asdict(found) for each, found in zip(tensors, measured, strict=True)]
        about, groups = descriptions.describe_step(step), descriptions.describe_groups(step)
        if as_json:
            return print_json({**about, "problems": step.problems, "groups": groups, "tensors": tensors})
        _print_tensors(tensors, stats)
        print_lines([""] * bool(tensors))
        rows = [[g["group"], f"{g['tensors']:,}", f"{g['parameters']:,}", text.size(g["size"])] for g in groups]
        print_table("~GROUP >TENSORS >PARAMETERS >SIZE", rows)
        title = f"{step.model}/{step.name}: {text.size(about['size'])}, saved {times.brief(about['saved'])}"
        print_lines([*[""] * bool(groups), title, *filter(None, [descriptions.metrics(step.numbers)])])
        descriptions.warn_of_gaps(step)


def _print_tensors(tensors: list[dict[str, Any]], stats: bool) -> None:
    several = len({each["group"] for each in tensors}) > 1

    def row(tensor: dict[str, Any]) -> list[str]:
        start = [tensor["group"] * several, tensor["name"], descriptions.shape(tensor["shape"]), tensor["dtype"]]
        if not stats:
            return [*start, f"{math.prod(tensor['shape']):,}"]
        numbers = (descriptions.number(tensor[key]) for key in ("mean", "std", "min", "max"))
        return [*start, *numbers, descriptions.not_finite(tensor)]

    rest = "?SHAPE ?DTYPE >MEAN >STD >MIN >MAX NOT-FINITE" if stats else "SHAPE DTYPE >PARAMETERS"
    print_table(f"~GROUP ~NAME {rest}", map(row, tensors))
