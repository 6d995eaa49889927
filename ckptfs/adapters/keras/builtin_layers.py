"""The variables of Keras' own layer classes, in the order that they are saved."""

import re
from collections.abc import Sequence

from ckptfs.adapters.keras.layer_specs import LayerSpec
from ckptfs.adapters.layout import Tensor

_RANKS = ("1D", "2D", "3D")
CELLS = {kind: f"{kind}Cell" for kind in ("LSTM", "GRU", "SimpleRNN")} | {
    f"ConvLSTM{n}": "ConvLSTMCell" for n in _RANKS
}
ATTENTION = ("MultiHeadAttention", "GroupedQueryAttention", "GroupQueryAttention")
COMPOSITES = (*CELLS, *ATTENTION, "RNN", "Bidirectional")  # one layer to a user, though made of several

_KERNEL_CLASSES = ["Dense", "EinsumDense", "DepthwiseConv1D", "DepthwiseConv2D"]
_KERNEL_CLASSES += [f"Conv{rank}{suffix}" for rank in _RANKS for suffix in ("", "Transpose")]
# A bias comes last, and is the only one that may be absent.
_VARIABLES = {
    **dict.fromkeys(_KERNEL_CLASSES, ("kernel", "bias")),
    **dict.fromkeys(CELLS.values(), ("kernel", "recurrent_kernel", "bias")),
    **dict.fromkeys(("SeparableConv1D", "SeparableConv2D"), ("depthwise_kernel", "pointwise_kernel", "bias")),
    "Embedding": ("embeddings",),
    "Normalization": ("mean", "variance", "count"),
    "PReLU": ("alpha",),
    "RMSNormalization": ("scale",),
}
# What follows gamma and beta, either of which may be absent.
_NORMS = {"BatchNormalization": ("moving_mean", "moving_variance"), "LayerNormalization": (), "GroupNormalization": ()}
_WITHOUT_VARIABLES = ["TimeDistributed", "Sequential", "Functional", "InputLayer", "Flatten"]


def snake_case(kind: str) -> str:
    """A class's name as Keras spells it in paths and default names."""
    return re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", re.sub(r"\W", "", kind)).lower()


_CLASSES = {snake_case(kind): kind for kind in (*_VARIABLES, *_NORMS, *COMPOSITES, *_WITHOUT_VARIABLES)}


def unnumbered(name: str) -> str:
    stem, _, number = name.rpartition("_")
    return stem if stem and number.isdecimal() else name


def class_of_default_name(name: str) -> str:
    """The built-in class that `dense_2` and the like stand for, or nothing."""
    return _CLASSES.get(unnumbered(name), "")


def variable_names(spec: LayerSpec, tensors: Sequence[Tensor]) -> Sequence[str]:
    """A name for each of all a layer's own tensors: empty where the file does not settle it."""
    unknown = [""] * len(tensors)
    if spec.custom or not tensors:
        return unknown
    if spec.kind in _NORMS:
        return _norm_names(spec, tensors) or unknown
    names = _VARIABLES.get(spec.kind)
    if names is None or tensors[0].dtype == "uint8":
        return unknown
    if tensors[0].dtype == "int8":  # quantized: what follows depends on the mode
        return [names[0], *unknown[1:]]
    if spec.kind == "Normalization" and tensors[-1].shape:
        return unknown
    return names[: len(tensors)] if len(tensors) in (len(names), len(names) - (names[-1] == "bias")) else unknown


def _norm_names(spec: LayerSpec, tensors: Sequence[Tensor]) -> Sequence[str]:
    statistics = _NORMS[spec.kind]
    learned = len(tensors) - len(statistics)
    if not 0 <= learned <= 2 or len({tensor.shape for tensor in tensors}) > 1:
        return ()
    if learned != 1:
        return (*("gamma", "beta")[:learned], *statistics)
    config = spec.config or {}
    only = "gamma" if config.get("scale") or config.get("rms_scaling") else "beta" if config.get("center") else ""
    return (only, *statistics)
