"""tf.Module, and whatever else TensorFlow tracks: its variables and tables by the paths that lead to them."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow

from ckptfs.adapters.layout import MODEL
from ckptfs.api.keras import weight_matching
from ckptfs.api.state.frameworks import is_a, is_keras_optimizer
from ckptfs.api.state.load_plan import origin
from ckptfs.api.state.tracked_objects import members
from ckptfs.api.steps.object_graph import GraphNode
from ckptfs.catalog.escapes import free_name
from ckptfs.errors import NotFound, UsageError

_Reached = dict[int, tuple[Any, GraphNode]]  # each object, by its id, with the node that the same edges lead to


def from_bundle(module: Any, saved: Mapping[str, Any], name: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The members of `module`, and what a TensorFlow checkpoint has for each."""
    live, optional = members(module, whole_keras=False), {}
    if is_a(module, "keras", "layers.Layer"):
        from ckptfs.api.keras.models import running_state

        kept, running = set(map(id, module.weights)), set(map(id, running_state(module)))
        optional = {path: each for path, each in live.items() if id(each) in running}
        live = {path: each for path, each in live.items() if id(each) in kept}
    if not (nodes := origin(saved)["graph"]()):
        names = {path: (each.name or "").partition(":")[0].replace("/", ".") for path, each in live.items()}
        return live, {path: saved[scoped] for path, scoped in names.items() if scoped in saved}
    if name not in nodes[0].children and name != MODEL:  # a model may have been the root itself
        raise NotFound(f"the checkpoint has no {name!r}: it has {', '.join(map(repr, nodes[0].children))}")
    root = nodes[nodes[0].children.get(name, 0)]
    reached, again = _by_graph(module, root, nodes)
    found = {path: reached[id(each)][1] for path, each in live.items() if id(each) in reached}
    _place_keras_weights(live, found, reached, _below(root, nodes), getattr(module, "name", ""))
    for path, each in optional.items():
        if id(each) in reached and getattr(reached[id(each)][1].value, "shape", None) == tuple(each.shape):
            live[path], found[path] = reached[id(each)]
    for edge, variable, node in again:
        found[path := free_name(edge, live)], live[path] = node, variable
    return live, {path: node.value for path, node in found.items() if node.value is not None}


def refresh_normalizations(module: Any) -> None:
    """Updates each Keras Normalization after a load, since it computes with copies of its variables."""
    layers = (it for it in members(module).values() if is_a(it, "keras", "layers.Layer"))
    for layer in (each for whole in layers for each in whole._flatten_layers()):
        if is_a(layer, "keras", "layers.Normalization"):
            layer.finalize_state()


def _place_keras_weights(
    live: dict[str, Any], found: dict[str, GraphNode], reached: _Reached, saved: Sequence[GraphNode], model: str
) -> None:
    """The edges to a Keras layer are its position, which differs in a model that has only some of the layers."""
    layers = [ours for ours, _ in reached.values() if is_a(ours, "keras", "layers.Layer")]
    weights = {id(each): each for layer in layers for each in layer.weights}
    for untracked in weights.keys() - set(map(id, live.values())):  # TensorFlow does not see a layer's Python lists
        live[free_name(weights[untracked].path, live)] = weights[untracked]
    paths = {at: it.path.removeprefix(f"{model}/") for at, it in live.items() if id(it) in weights}
    placed = {at: found.pop(at) for at in paths if at in found}
    named = weight_matching.in_graph(paths, placed, saved, weight_matching.Naming(layers))
    is_moved = any(node is not placed.get(at, node) for at, node in named.items())
    slots = {id(it) for ours, _ in reached.values() if is_keras_optimizer(ours) for it in ours.variables}
    if is_moved and not slots.isdisjoint(map(id, live.values())):
        raise UsageError("the checkpoint has the Keras layers in another order: load them without an optimizer")
    found |= named


def _by_graph(
    module: Any, root: GraphNode, nodes: Sequence[GraphNode]
) -> tuple[_Reached, list[tuple[str, Any, GraphNode]]]:
    """Walks the live and the saved graph together. Also gives shared variables that were saved apart."""
    reached, again = {id(module): (module, root)}, []
    queue = deque(reached.values())
    while queue:
        ours, theirs = queue.popleft()
        children = tensorflow.train.TrackableView.children(ours) if theirs.children else {}
        for edge in (edge for edge in children if edge in theirs.children):
            child, node = children[edge], nodes[theirs.children[edge]]
            if id(child) not in reached:
                reached[id(child)] = child, node
                queue.append((child, node))
            elif node is not reached[id(child)][1] and isinstance(child, tensorflow.Variable):
                again.append((edge, child, node))
    return reached, again


def _below(root: GraphNode, nodes: Sequence[GraphNode]) -> list[GraphNode]:
    seen, queue = set(root.children.values()), deque(root.children.values())
    while queue:
        new = set(nodes[queue.popleft()].children.values()) - seen
        seen |= new
        queue += new
    return [nodes[number] for number in seen if nodes[number].value is not None]
