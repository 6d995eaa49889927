"""The layers of a Keras file, from the `Layout.detail` that the Keras adapters give."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ckptfs.adapters.keras.layer_graph import Graph
from ckptfs.adapters.keras.layer_specs import parse_spec
from ckptfs.adapters.layout import Array
from ckptfs.adapters.translation.layers import (
    CommonLayer,
    Interpretation,
    Slot,
    dotted,
    identity_slot,
    recurrent_kind,
    standalone_layer,
    transposed_slot,
)

_KINDS = {
    "Dense": "dense",
    "Embedding": "embedding",
    "LayerNormalization": "layer-norm",
    "GroupNormalization": "layer-norm",
    "RMSNormalization": "layer-norm",
    **{f"Conv{rank}D": "convolution" for rank in (1, 2, 3)},
    **{f"Conv{rank}DTranspose": "transposed" for rank in (1, 2, 3)},
    **{f"DepthwiseConv{rank}D": "depthwise" for rank in (1, 2)},
}
_NORM_ROLES = {"gamma": "weight", "beta": "bias", "moving_mean": "running_mean", "moving_variance": "running_var"}
_PROJECTION = re.compile(r"(.*)/(?:_?(query|key|value|output)_dense|(query|key|value)|attention_(output))")
_DIRECTION = re.compile(r"(.*)/(forward|backward)_\w+(?:/\w*cell\w*)?")


@dataclass(frozen=True)
class _VariableOwner:
    """One Keras object that has variables: a layer, a cell, or a projection of an attention layer."""

    name: str
    path: str
    kind: str  # its class, or that of the layer that it is part of; empty if the file does not say
    config: Mapping[str, Any]
    arrays: list[Array]

    @property
    def variables(self) -> list[str]:
        return [array.name.rpartition(".")[2] for array in self.arrays]

    def layer(self, interpretations: Sequence[Interpretation], part: str = "") -> CommonLayer:
        label = dotted(self.name.rpartition(".")[2], part)
        return CommonLayer(dotted(self.name, part), tuple(interpretations), f"{self.path}/{part}".rstrip("/"), label)


def is_keras(detail: Any) -> bool:
    return isinstance(detail, dict) and "datasets" in detail


def keras_classes(detail: Any) -> list[str]:
    """Words for what the model has, weights or not: "flatten" once for each such layer, "reshape", "channelsfirst"."""
    entries = detail["layers"]
    others = [entry["name"] for entry in entries if not entry["class"]] + list(detail.get("names", ()))
    words = {_word(step) for text in others for step in re.split(r"[./]", text)} - {"flatten"}
    layouts = {_word(str(entry.get("config", {}).get("data_format"))) for entry in entries}
    return [_word(entry["class"]) for entry in entries] + sorted(words | layouts)


def keras_layers(arrays: Sequence[Array], detail: Any) -> list[CommonLayer]:
    layers: list[CommonLayer] = []
    forward: dict[str, int] = {}
    for owner in _owners(arrays, detail):
        found = _recurrent(owner) or _projection(owner) or _separable(owner)
        direction = _DIRECTION.fullmatch(owner.path) if "recurrent_kernel" in owner.variables else None
        if found and direction and direction[1] in forward:
            at = forward.pop(direction[1])
            ahead, back = (layers[at], found[0])[:: 1 if direction[2] == "backward" else -1]
            layers[at] = _bidirectional(ahead, back, direction[1])
            continue
        if found and direction:
            forward[direction[1]] = len(layers)
        if not found and (interpretations := _interpretations(owner)):
            found = [owner.layer(interpretations)]
        layers += found or map(standalone_layer, owner.arrays)
    if graph := detail.get("graph"):
        layers = _connected(layers, graph)
    if not detail["ordered"]:
        # A subclassed model lists some of its attributes as "layers", in an order that need not be that of their use.
        return [replace(layer, branch="".join(re.findall(r"^layers/[^/]*", layer.path))) for layer in layers]
    if any(entry["class"] == "InputLayer" for entry in detail["layers"]):
        # A functional model interleaves parallel branches, so its order counts only where the labels can confirm it.
        return [replace(layer, branch=re.sub(r"[\d_]", "", layer.label)) for layer in layers]
    return layers


def _connected(layers: list[CommonLayer], graph: Graph) -> list[CommonLayer]:
    """Set each layer's `fed_by`, passing over the layers without weights that have one input."""
    outputs: dict[str, str] = {}  # for each node with weights, the layer that gives its output, if that is known
    for layer in layers:
        node = layer.name
        while node and node not in graph:
            node = node.rpartition(".")[0]
        outputs[node] = layer.name if layer.name in (node, f"{node}.pointwise") else ""

    def feeder(node: str) -> str:
        seen = set()
        while len(graph.get(node, ())) == 1 and node not in seen:
            seen.add(node)
            if (node := graph[node][0]) in outputs:
                return outputs[node]
        return ""

    return [replace(layer, fed_by=feeder(layer.name)) for layer in layers]


def _word(text: str) -> str:
    return re.sub(r"(\dd)?(_\d+)?$|_", "", text.lower())


def _owners(arrays: Sequence[Array], detail: Any) -> Iterator[_VariableOwner]:
    by_name = {array.name: array for array in arrays}
    for index, entry in enumerate(detail["layers"]):
        held: dict[str, list[Array]] = {}
        for name in filter(by_name.__contains__, entry["tensors"]):
            held.setdefault(detail["datasets"][name].rpartition("/")[0].removesuffix("/vars"), []).append(by_name[name])
        for path, own in held.items():
            name = own[0].name.rpartition(".")[0] or path.replace("/", ".")
            if "names" not in detail:  # Keras 2 files are arranged by name, and list their layers in order
                top = entry["name"] if "." in entry["name"] else f"layers/{index}"
                path = (top + name.removeprefix(entry["name"])).replace(".", "/")
            yield _VariableOwner(name, path, entry["class"], entry.get("config", {}), own)


def _interpretations(owner: _VariableOwner) -> list[Interpretation]:
    """Every interpretation that fits a norm, or a layer of one kernel."""
    if all(name in _NORM_ROLES for name in owner.variables):
        slots = {
            _NORM_ROLES[name]: identity_slot(array) for name, array in zip(owner.variables, owner.arrays, strict=True)
        }
        return [Interpretation("batch-norm" if "running_mean" in slots else "layer-norm", slots)]
    interpretations = [*_norms(owner.arrays), *_kernels(owner.arrays)]
    if owner.kind in _KINDS:
        return [interpretation for interpretation in interpretations if interpretation.kind == _KINDS[owner.kind]]
    if len(owner.arrays) == 1:
        interpretations.append(Interpretation("tensor", {"value": identity_slot(owner.arrays[0])}))
    return interpretations


def _norms(arrays: Sequence[Array]) -> Iterator[Interpretation]:
    statistics = ["running_mean", "running_var"]
    kinds = {
        1: {"layer-norm": ["weight"]},
        2: {"layer-norm": ["weight", "bias"]},
        3: {"no-center": ["weight", *statistics], "no-scale": ["bias", *statistics]},
        4: {"batch-norm": ["weight", "bias", *statistics]},
    }
    if len({array.shape for array in arrays}) == 1 == len(arrays[0].shape):
        for kind, roles in kinds.get(len(arrays), {}).items():
            yield Interpretation(kind, dict(zip(roles, map(identity_slot, arrays), strict=True)))


def _kernels(arrays: Sequence[Array]) -> Iterator[Interpretation]:
    kernel, *rest = arrays
    if len(kernel.shape) < 2:
        return
    *window, inputs, outputs = kernel.shape
    axes = (len(window) + 1, len(window), *range(len(window)))
    # A transposed kernel has its channel axes the other way round in every framework, so it moves as an ordinary one.
    ways = [
        ("convolution", Slot(kernel, kernel.shape, axes), outputs),
        ("transposed", Slot(kernel, kernel.shape, axes), inputs),
        ("depthwise", Slot(kernel, (*window, 1, inputs * outputs), axes), inputs * outputs),
    ]
    for kind, slot, biases in ways if window else [("dense", transposed_slot(kernel), outputs)]:
        if [array.shape for array in rest] in ([], [(biases,)]):
            yield Interpretation(kind, {"weight": slot} | ({"bias": identity_slot(rest[0])} if rest else {}))
    if not window and not rest:
        yield Interpretation("embedding", {"weight": identity_slot(kernel)})


def _separable(owner: _VariableOwner) -> list[CommonLayer]:
    """The two convolutions that the other frameworks would have."""
    if owner.variables[:2] != ["depthwise_kernel", "pointwise_kernel"]:
        return []
    first = [interpretation for interpretation in _kernels(owner.arrays[:1]) if interpretation.kind == "depthwise"]
    second = [interpretation for interpretation in _kernels(owner.arrays[1:]) if interpretation.kind == "convolution"]
    return [owner.layer(first, "depthwise"), owner.layer(second, "pointwise")] if first and second else []


def _projection(owner: _VariableOwner) -> list[CommonLayer]:
    """A part of an attention layer, as a dense layer: Keras gives the heads an axis of their own."""
    found = _PROJECTION.fullmatch(owner.path)
    kernel, *rest = owner.arrays
    if not found or len(kernel.shape) != 3 or owner.kind in _KINDS:
        return []
    part = found[2] or found[3] or found[4]
    split = 2 if part == "output" else 1
    folded = math.prod(kernel.shape[:split]), math.prod(kernel.shape[split:])
    if [array.shape for array in rest] not in ([], [kernel.shape[split:]]):
        return []
    slots = {"weight": Slot(kernel, folded, (1, 0))} | ({"bias": Slot(rest[0], folded[1:], (0,))} if rest else {})
    return [
        replace(owner, name=owner.name.rpartition(".")[0], path=found[1]).layer([Interpretation("dense", slots)], part)
    ]


def _recurrent(owner: _VariableOwner) -> list[CommonLayer]:
    if owner.variables[:2] != ["kernel", "recurrent_kernel"]:
        return []
    inputs, hidden, *biases = owner.arrays
    kind = recurrent_kind(hidden.shape[::-1]) if inputs.shape[1:] == hidden.shape[1:] else None
    if not kind or [bias.shape for bias in biases] not in ([], [hidden.shape[1:]], [(2, *hidden.shape[1:])]):
        return []
    slots = {"weight_ih": transposed_slot(inputs), "weight_hh": transposed_slot(hidden)}
    for bias in biases:
        roles = ("bias_ih", "bias_hh")[: len(bias.shape)]
        slots |= {role: Slot(bias, bias.shape[-1:], (0,), piece, len(roles)) for piece, role in enumerate(roles)}
    slots = {role: replace(slot, swap_gates=kind == "gru") for role, slot in slots.items()}
    layer = replace(owner, path=owner.path.removesuffix("/cell")).layer([Interpretation(kind, slots)])
    config = parse_spec(owner.config.get("layer")).config or owner.config
    if kind == "gru" and (len(slots) == 3 or config.get("reset_after") is False):
        return [replace(layer, unsupported="is a GRU with reset_after=False, which torch and MXNet do not have")]
    return [layer]


def _bidirectional(ahead: CommonLayer, back: CommonLayer, path: str) -> CommonLayer:
    (interpretation,), name = ahead.interpretations, ahead.name.rpartition(".")[0] or ahead.name
    slots = {
        **interpretation.slots,
        **{f"{role}_reverse": slot for role, slot in back.interpretations[0].slots.items()},
    }
    return CommonLayer(
        name,
        (Interpretation(interpretation.kind, slots),),
        path,
        name.rpartition(".")[2],
        ahead.unsupported or back.unsupported,
    )
