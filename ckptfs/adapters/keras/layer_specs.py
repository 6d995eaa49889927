"""What the Keras formats share: layers, their configurations, and unique readable names for their variables."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from ckptfs.adapters import limits
from ckptfs.adapters.layout import MODEL, Layout, Tensor
from ckptfs.adapters.sources import BytesSource
from ckptfs.errors import FormatError

FORMAT = "keras"


@dataclass(frozen=True)
class LayerSpec:
    """What is known of a layer's kind."""

    kind: str = ""  # the class's name
    config: dict[str, Any] | None = None
    custom: bool = False  # the user's class, whatever it is called

    @property
    def name(self) -> str:
        name = (self.config or {}).get("name")
        return name if isinstance(name, str) else ""

    def inner(self, key: str) -> "LayerSpec":
        return parse_spec((self.config or {}).get(key))

    def layers(self) -> Iterator["LayerSpec"]:
        listed = (self.config or {}).get("layers")
        return (spec for spec in map(parse_spec, listed if isinstance(listed, list) else ()) if spec.kind)


@dataclass(frozen=True)
class Variable:
    group: str
    name: str
    tensor: Tensor  # named by its HDF5 path


@dataclass(frozen=True)
class KerasLayer:
    name: str
    spec: LayerSpec
    variables: Sequence[Variable]


def parse_spec(serialized: Any) -> LayerSpec:
    if not isinstance(serialized, dict) or not isinstance(kind := serialized.get("class_name"), str):
        return LayerSpec()
    config, module = serialized.get("config"), serialized.get("module", "keras")
    if isinstance(config, list):  # a Sequential before Keras 2.2.3
        config = {"layers": config}
    custom = not isinstance(module, str) or module.partition(".")[0] not in ("keras", "tf_keras")
    return LayerSpec(kind, config if isinstance(config, dict) else None, custom)


def load_spec(text: str | bytes) -> LayerSpec:
    """A model's configuration. The weights are still worth showing when it cannot be read."""
    data = text.encode() if isinstance(text, str) else text
    try:
        limits.check_json(BytesSource(data), 0, len(data))
        spec = parse_spec(json.loads(data))  # Keras writes Infinity and NaN, which only Python's parser takes
        msgspec.msgpack.encode(spec.config)  # it is stored with the layout
    except (FormatError, ValueError, OverflowError, RecursionError):
        return LayerSpec()
    return spec


def assemble(layers: Iterable[KerasLayer], others: Iterable[Variable], ordered: bool) -> Layout:
    """The tensors of `layers` and `others`. Where two would share a name, both go by their HDF5 paths.

    The detail has the model's `layers`, whether they are `ordered` as the model has them, the `datasets` (HDF5 paths)
    of the model's tensors by name, and the `paths` of all tensors by position.
    """
    layers = list(layers)
    variables = [*(variable for layer in layers for variable in layer.variables), *others]
    uses = Counter((variable.group, variable.name) for variable in variables)
    paths = {variable.tensor.name for variable in variables}

    def name(variable: Variable) -> str:
        clear = uses[variable.group, variable.name] == 1 and variable.name not in paths
        return variable.name if clear else variable.tensor.name

    listed = [
        {"name": layer.name, "class": layer.spec.kind, "tensors": [name(variable) for variable in layer.variables]}
        | ({} if layer.spec.config is None else {"config": layer.spec.config})
        for layer in layers
    ]
    datasets = {name(variable): variable.tensor.name for variable in variables if variable.group == MODEL}
    tensors = tuple(replace(variable.tensor, group=variable.group, name=name(variable)) for variable in variables)
    paths_in_order = [variable.tensor.name for variable in variables]
    detail = {"layers": listed, "datasets": datasets, "ordered": ordered, "paths": paths_in_order}
    return Layout(FORMAT, tensors, detail=detail)
