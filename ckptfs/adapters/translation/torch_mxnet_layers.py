"""The layers of torch and MXNet, which lay their weights out alike and name each after its part in the layer."""

import re
from collections.abc import Sequence

from ckptfs.adapters.layout import Array
from ckptfs.adapters.translation.layers import (
    PROJECTIONS,
    CommonLayer,
    Slot,
    dotted,
    identity_slot,
    layer,
    projections,
    recurrent_kind,
    standalone_layer,
)

_ROLES = {
    "gamma": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_var": "running_var",
    **{role: role for role in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")},
}
_ATTENTION = ("in_proj_weight", "in_proj_bias", "q_proj_weight", "k_proj_weight", "v_proj_weight")
_RECURRENT = [
    re.compile(pattern)
    for pattern in (
        r"(?:(?P<layer>.*)\.)?(?P<role>weight|bias)_(?P<side>[ih])h(?:_l(?P<level>\d+))?(?P<back>_reverse)?",
        r"(?:(?P<layer>.*?)[._])??(?:_unfused\.(?P<level>\d+)\.)?(?:(?:l|(?P<back>r))_cell\.)?"
        r"(?P<side>[ih])2h_(?P<role>weight|bias)",
    )
]
_EXPORTED_RECURRENT = re.compile(
    r"(?P<layer>.*)_(?:l|(?P<back>r))(?P<level>\d+)_(?P<side>[ih])2h_(?P<role>weight|bias)"
)


def named_layers(arrays: Sequence[Array]) -> list[CommonLayer]:
    """The layers that `arrays` make up, in the order of the file."""
    owners: dict[tuple[str, str], dict[str, Slot]] = {}
    for array in arrays:
        family, name, role = _place(array.name)
        slots = owners.setdefault((family, name), {})
        if role in slots:
            slots = owners.setdefault(("loose", array.name), {})
        slots[role] = identity_slot(array)
    found: list[CommonLayer] = []
    for (family, name), slots in owners.items():
        read = {"attention": _attention, "recurrent": _recurrent, "simple": _simple}.get(family)
        found += (read and read(name, slots)) or [standalone_layer(slot.array) for slot in slots.values()]
    return found


def _place(full_name: str) -> tuple[str, str, str]:
    """The family of layer that a tensor's name suggests, that layer's name, and the tensor's role in it."""
    name = re.sub(r"^(arg|aux):", "", full_name)
    exported = name != full_name  # such names are joined by underscores: "conv0_weight"
    for pattern in [_EXPORTED_RECURRENT] * exported + _RECURRENT:
        if match := pattern.fullmatch(name):
            role = f"{match['role']}_{match['side']}h{'_reverse' if match['back'] else ''}"
            return "recurrent", dotted(match["layer"], match["level"] and f"l{match['level']}") or "cell", role
    owner, _, last = name.rpartition(".")
    if last in _ATTENTION:
        return "attention", owner, last
    if last in _ROLES:
        return "simple", owner or "model", _ROLES[last]
    for suffix, role in _ROLES.items():
        if exported and name.endswith(f"_{suffix}"):
            return "simple", name.removesuffix(f"_{suffix}"), role
    return "loose", full_name, "value"


def _simple(name: str, slots: dict[str, Slot]) -> list[CommonLayer]:
    if "running_mean" in slots and "running_var" in slots:
        shapes = {slot.shape for role, slot in slots.items() if role != "num_batches_tracked"}
        return [layer(name, "batch-norm", slots)] if len(shapes) == 1 else []
    if "weight" not in slots or slots.keys() - {"weight", "bias"}:
        return []
    shape = slots["weight"].shape
    if len(shape) < 2 or ("bias" in slots and slots["bias"].shape == shape):
        return [layer(name, "layer-norm", slots)]
    kind = "convolution" if len(shape) > 2 else "dense" if "bias" in slots else "matrix"
    return [layer(name, kind, dict(sorted(slots.items(), reverse=True)))]


def _recurrent(name: str, slots: dict[str, Slot]) -> list[CommonLayer]:
    kind = "weight_hh" in slots and "weight_ih" in slots and recurrent_kind(slots["weight_hh"].shape)
    return [layer(name, kind, slots)] if kind else []


def _attention(name: str, slots: dict[str, Slot]) -> list[CommonLayer]:
    """torch's MultiheadAttention, as the dense layers that others build it from. Its `out_proj` is one already."""
    stacked = {role: slots[f"in_proj_{role}"] for role in ("weight", "bias") if f"in_proj_{role}" in slots}
    if any(not slot.shape or slot.shape[0] % 3 for slot in stacked.values()):
        return []
    if len(stacked) == len(slots) and "weight" in stacked:
        return projections(name, stacked)
    if "weight" in stacked or len(slots) - len(stacked) != 3:
        return []
    return [
        layer(
            dotted(name, part),
            "dense",
            {"weight": slots[f"{part[0]}_proj_weight"], **{role: bias.third(index) for role, bias in stacked.items()}},
        )
        for index, part in enumerate(PROJECTIONS)
    ]
