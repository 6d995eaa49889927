"""Finds the layers that meet a flattened feature map: Keras flattens with channels last, the others channels first."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from ckptfs.adapters.translation.layers import CommonLayer, Interpretation

CONVOLUTIONS = ("convolution", "depthwise", "transposed")
_NORMS = ("batch-norm", "no-scale", "no-center", "layer-norm")
# With one of these in the model, what a Flatten is given need not be the last convolution's output.
_REARRANGING = {"reshape", "permute", "concatenate", "lambda", "timedistributed", "repeatvector", "channelsfirst"}


@dataclass(frozen=True)
class FlattenSite:
    layer: CommonLayer
    option: str  # "flatten" for the layer's inputs, "unflatten" for its outputs
    channels: tuple[int, ...]  # those that would fit
    certain: bool = False


def find(layers: Mapping[CommonLayer, Interpretation], classes: Sequence[str]) -> list[FlattenSite]:
    """Where the channel order may matter in a Keras model. `classes` is as `keras_classes` gives it."""
    widths = {layer: found for layer, interpretation in layers.items() if (found := _widths(interpretation))}
    convolutions = [found for layer, found in widths.items() if layers[layer].kind in CONVOLUTIONS]
    norms = {layer: found[0] for layer, found in widths.items() if layers[layer].kind in _NORMS}
    flat = {layer: found for layer, found in widths.items() if layers[layer].kind not in CONVOLUTIONS + _NORMS}
    if not convolutions:
        return []
    taken, made = (Counter(side) for side in zip(*convolutions, strict=True))
    last = made - taken
    entries, exits = _unexplained(flat, 0), _unexplained(flat, 1)
    flattens = classes.count("flatten")
    decodes = "upsampling" in classes or any(interpretation.kind == "transposed" for interpretation in layers.values())

    findings = []
    entry_widths = {flat[layer][0] for layer in entries}
    one_chain = last.total() == len(entry_widths) == flattens == 1 and _REARRANGING.isdisjoint(classes)
    if one_chain and min(entry_widths) % min(last) == 0:
        fed = [layer for layer, (width, _) in flat.items() if width in entry_widths]
        if channels := _divisors(min(entry_widths), last):
            findings = [FlattenSite(layer, "flatten", channels, len(fed) == len(entries)) for layer in fed]
    else:
        for layer, (width, _) in flat.items():
            channels = _divisors(width, made if flattens or decodes or not last else last)
            unexplained = layer in entries and bool(channels or (flattens and width not in made))
            if unexplained or (channels and (flattens or decodes)):
                findings.append(FlattenSite(layer, "flatten", channels))
        for layer, (_, width) in flat.items():
            leads_on = decodes or ("reshape" in classes and (layer in exits or not exits))
            if leads_on and layers[layer].kind == "dense" and (channels := _divisors(width, taken)):
                findings.append(FlattenSite(layer, "unflatten", channels))

    by_width = {flat[found.layer][found.option == "unflatten"]: found for found in findings}
    counts = Counter(norms.values())
    for layer, width in norms.items():
        if (beside := by_width.get(width)) and counts[width] > made[width]:
            findings.append(FlattenSite(layer, "flatten", beside.channels, beside.certain and not made[width]))
    return findings


def axes(interpretation: Interpretation, option: str) -> dict[str, int]:
    """The parameters that `option` reorders, and along which axis."""
    if interpretation.kind in _NORMS:
        return {role: 0 for role, slot in interpretation.slots.items() if len(slot.shape) == 1 and option == "flatten"}
    if interpretation.kind in CONVOLUTIONS or interpretation.kind == "embedding":
        return {}
    if option == "flatten":
        return {role: 1 for role in ("weight", "weight_ih", "weight_ih_reverse") if role in interpretation.slots}
    return {role: 0 for role in ("weight", "bias") if role in interpretation.slots}


def reorder(values: NDArray[Any], axis: int, channels: int, to_last: bool) -> NDArray[Any]:
    grid = (channels, -1) if to_last else (-1, channels)
    unfolded = values.reshape(*values.shape[:axis], *grid, *values.shape[axis + 1 :])
    return unfolded.swapaxes(axis, axis + 1).reshape(values.shape)


def _widths(interpretation: Interpretation) -> tuple[int, int] | None:
    """The features that a layer takes and gives."""
    shapes = {role: slot.shape for role, slot in interpretation.slots.items()}
    weight = shapes.get("running_mean") or shapes.get("weight", ())
    if "weight_ih" in shapes:
        return shapes["weight_ih"][-1], shapes["weight_hh"][1] * (1 + ("weight_hh_reverse" in shapes))
    if len(weight) < 2 or interpretation.kind in _NORMS:
        return (weight[0], weight[0]) if len(weight) == 1 else None
    if interpretation.kind == "depthwise":
        return interpretation.slots["weight"].array.shape[-2], weight[0]
    if interpretation.kind == "embedding":
        return 0, weight[1]
    return (weight[0], weight[1]) if interpretation.kind == "transposed" else (weight[1], weight[0])


def _unexplained(widths: Mapping[CommonLayer, tuple[int, int]], end: int) -> set[CommonLayer]:
    """The layers whose input (`end` 0) or output (1) fits the opposite end of no other layer."""
    opposite = Counter(pair[1 - end] for pair in widths.values())
    return {layer for layer, pair in widths.items() if pair[end] and opposite[pair[end]] == (pair[0] == pair[1])}


def _divisors(width: int, channels: Iterable[int]) -> tuple[int, ...]:
    return tuple(sorted(count for count in channels if 1 < count < width and width % count == 0))
