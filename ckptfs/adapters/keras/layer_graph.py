"""Which layer feeds which, from the configuration of a functional or sequential Keras model."""

from collections.abc import Iterator
from typing import Any

from ckptfs.adapters.keras.layer_specs import LayerSpec, parse_spec
from ckptfs.adapters.layout import MAX_NESTING

Graph = dict[str, list[str]]  # by layer, the layers whose outputs it takes; a nested model's have dotted names


def with_graph(detail: Any, model: LayerSpec) -> Any:
    """Add the model's `graph` to a layout's detail. A subclassed model has none: its connections are in its code."""
    graph: Graph = {}
    _add(graph, model, "", [], 0)
    return detail | {"graph": graph} if detail and graph else detail


def _add(graph: Graph, model: LayerSpec, prefix: str, inputs: list[str], depth: int) -> list[str] | None:
    """Add a model that takes these `inputs`. Return its outputs, or None if it is a single layer."""
    config = model.config or {}
    listed, is_sequential = config.get("layers"), model.kind == "Sequential"
    if not isinstance(listed, list) or not (is_sequential or "output_layers" in config) or depth > MAX_NESTING:
        return None
    previous = inputs
    for entry in listed:
        if not (layer := parse_spec(entry)).kind:
            continue
        name = prefix + layer.name
        if layer.kind == "InputLayer":
            fed_by = inputs
        else:
            fed_by = previous if is_sequential else [prefix + each for each in _mentioned(entry.get("inbound_nodes"))]
        outputs = _add(graph, layer, f"{name}.", fed_by, depth + 1)
        graph[name] = list(dict.fromkeys(fed_by if outputs is None else outputs))
        previous = [name]
    return previous if is_sequential else [prefix + each for each in _mentioned(config["output_layers"])]


def _mentioned(value: Any) -> Iterator[str]:
    """Yield the layers that a value refers to. Keras 2 and 3 both write a reference as [name, call, output, ...]."""
    waiting = [value]
    while waiting:
        match waiting.pop():
            case [str(name), int(), int(), *rest]:
                yield name
                waiting += rest
            case list(items):
                waiting += items
            case dict(entries):
                waiting += entries.values()
