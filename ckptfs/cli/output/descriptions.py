"""Steps and tensors, as the commands that look inside them describe them."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import click

from ckptfs.cli.options import single_option
from ckptfs.cli.output import times
from ckptfs.cli.output.tables import print_lines

if TYPE_CHECKING:
    from ckptfs.adapters.layout import Tensor
    from ckptfs.catalog.step import Step

Command = TypeVar("Command", bound=Callable[..., None])


def layer_options(default: str) -> Callable[[Command], Command]:
    group = single_option("--group", metavar="NAME", help=f"Only this group, such as optimizer.  [default: {default}]")
    layers = click.option(
        "--layers", multiple=True, metavar="PATTERN", help="Only these tensors, as in '*.attn.*'. May be repeated."
    )
    return lambda command: group(layers(command))


def saved_ms(step: "Step") -> int:
    """Return when the step's last file was committed, by the store's clock. A writer can set an mtime to anything."""
    return int(1000 * max((file.saved for file in step.own_files), default=0)) or step.mtime_ns // 1_000_000


def size_of(step: "Step") -> int:
    return sum(file.content.size for file in step.files.values())


def describe_step(step: "Step") -> dict[str, Any]:
    incomplete = step.incomplete
    return {
        "model": step.model,
        "step": step.name,
        "size": size_of(step),
        "saved": times.exact(saved_ms(step)),
        "complete": not incomplete,
        "incomplete": incomplete,
        "pinned": any(file.pinned for file in step.own_files),
        "metadata": dict(step.metadata),
    }


def describe_tensor(tensor: "Tensor | None") -> dict[str, Any] | None:
    return None if tensor is None else {"dtype": tensor.dtype, "shape": tensor.shape}


def describe_groups(step: "Step") -> list[dict[str, Any]]:
    """Summarise each group of tensors. Tied weights count once among the parameters."""
    from ckptfs.adapters.arrays import nbytes
    from ckptfs.adapters.layout import MODEL

    def describe(name: str, tensors: "Mapping[str, Tensor]") -> dict[str, Any]:
        distinct = {repr(each.parts or key) + repr(each.shape): each for key, each in tensors.items()}.values()
        parameters, size = sum(math.prod(each.shape) for each in distinct), sum(map(nbytes, distinct))
        return {"group": name, "tensors": len(tensors), "parameters": parameters, "size": size}

    groups = sorted(step.grouping.groups.items(), key=lambda pair: (pair[0] != MODEL, pair[0]))
    return [describe(name, group.tensors) for name, group in groups]


def warn_of_gaps(step: "Step") -> None:
    """Warn of a step whose layers may be missing, so that this is not mistaken for a change to the model."""
    problems = [f"{each.path or '.'}: {each.problem}" for each in step.grouping.checkpoints if each.problem]
    reasons = [f" is incomplete: {reason}" for reason in step.incomplete[:3]] or [f": {each}" for each in problems[:3]]
    print_lines((f"Warning: {step.model}/{step.name}{reason}" for reason in reasons), err=True)


def metrics(numbers: Mapping[str, float]) -> str:
    return " ".join(f"{key}={number(value)}" for key, value in numbers.items())


def number(value: float | None) -> str:
    return "" if value is None else str(value) if isinstance(value, int) else f"{value:.4g}"


def shape(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes)) or "scalar"


def not_finite(found: Mapping[str, Any]) -> str:
    return ", ".join(f"{found[key]:,} {word}" for key, word in (("nan", "NaN"), ("inf", "Inf")) if found.get(key))
