"""`ckptfs diff`."""

import dataclasses
import math
from collections import Counter
from typing import Any

import click

from ckptfs.cli import arguments, completion
from ckptfs.cli.access import Access
from ckptfs.cli.options import json_option, store_options
from ckptfs.cli.output import descriptions
from ckptfs.cli.output.progress import progress
from ckptfs.cli.output.tables import print_json, print_lines, print_table


@click.command()
@arguments.store
@arguments.name("first", "MODEL/STEP", complete=completion.steps)
@arguments.name("second", "MODEL/STEP", complete=completion.steps, required=True)
@descriptions.layer_options("the model, if both have one")
@json_option
@store_options
def diff(
    access: Access, store: str, first: str, second: str, group: str | None, layers: tuple[str, ...], as_json: bool
) -> None:
    """Show the layers that were added, removed or changed between two steps.

    RELATIVE is the norm of the change over the norm of the layer, and LARGEST is the largest change of one element.
    Equal layers are not fetched.
    """
    from ckptfs.adapters.layout import MODEL
    from ckptfs.operations.inspecting import comparison
    from ckptfs.operations.inspecting.layers import layers_of, require_tensors
    from ckptfs.operations.view import view_of

    with access.reading(store) as opened:
        view = view_of(opened)
        steps = [view.step(first), view.step(second)]
        for step in steps:
            require_tensors(step)
        for step in steps:
            descriptions.warn_of_gaps(step)
        group = MODEL if group is None and all(step.grouping.model for step in steps) else group
        before, after = layers_of(view, steps, group, layers)
        with progress("Comparing") as advance:
            found = comparison.compare(before, after, advance)
    counted = Counter(each.kind for each in found.values())
    counts = {
        kind: counted[kind] for kind in (comparison.CHANGED, comparison.ADDED, comparison.REMOVED, comparison.EQUAL)
    }
    listed = [
        {
            "group": key[0],
            "name": key[1],
            "change": each.kind,
            "before": descriptions.describe_tensor(each.before),
            "after": descriptions.describe_tensor(each.after),
            **(dataclasses.asdict(each.distance) if each.distance else {}),
        }
        for key, each in found.items()
        if each.kind != comparison.EQUAL
    ]
    if as_json:
        return print_json({"steps": [f"{step.model}/{step.name}" for step in steps], **counts, "tensors": listed})
    rows = [_row(each, with_group=group is None) for each in listed]
    print_table("CHANGE ~GROUP ~NAME >RELATIVE >LARGEST >ELEMENTS ~NOTE", rows)
    summary = ", ".join(f"{count:,} {kind}" for kind, count in counts.items())
    print_lines([*[""] * bool(rows), summary + ("" if group is None else f" in the group {group}")])


def _row(tensor: dict[str, Any], with_group: bool) -> list[str]:
    sides = [side for side in (tensor["before"], tensor["after"]) if side]
    forms = [[descriptions.shape(side["shape"]) for side in sides], [side["dtype"] for side in sides]]
    notes = [" -> ".join(form) for form in forms if len(set(form)) == len(sides)]
    share = tensor["changed"] / (math.prod(sides[0]["shape"]) or 1) if "changed" in tensor else None
    return [
        tensor["change"],
        tensor["group"] * with_group,
        tensor["name"],
        descriptions.number(tensor.get("relative")),
        descriptions.number(tensor.get("largest")),
        "" if share is None else f"{100 * share:.3g}%",
        ", ".join(filter(None, [*notes, descriptions.not_finite(tensor)])),
    ]
