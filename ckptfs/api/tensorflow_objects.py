"""tf.Module, and whatever else TensorFlow tracks: its variables and tables by the paths that lead to them."""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import tensorflow

from ckptfs.adapters.keras_variables import class_called, snake_case, unnumbered
from ckptfs.adapters.layout import MODEL
from ckptfs.api.frameworks import is_a, is_hash_table, is_variable
from ckptfs.api.loading import origin
from ckptfs.api.object_graph import Node
from ckptfs.errors import NotFound
from ckptfs.tree.escapes import free_name


def members(module: Any, whole_keras: bool = True) -> dict[str, Any]:
    """What holds state below `module`. With `whole_keras`, a Keras layer or optimizer is one member."""
    found: dict[str, Any] = {}
    queue, seen = deque([("", module)]), {id(module): module}
    while queue:
        path, node = queue.popleft()
        is_whole = whole_keras and is_a(node, "keras", "layers.Layer", "optimizers.Optimizer")
        # An iterator has state that only TensorFlow can write. Listing it makes that an error and not a loss.
        is_opaque = isinstance(node, tensorflow.data.Iterator | tensorflow.train.experimental.PythonState)
        if is_variable(node) or is_hash_table(node) or is_whole or is_opaque:
            found[free_name(path, found)] = node
            continue
        for edge, child in tensorflow.train.TrackableView.children(node).items():
            if id(child) not in seen and edge != "save_counter":
                seen[id(child)] = child
                queue.append((f"{path}.{edge.lstrip('_')}".lstrip("."), child))
    return found


def from_bundle(module: Any, saved: Mapping[str, Any], name: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The members of `module`, and what a TensorFlow checkpoint has for each."""
    live = members(module, whole_keras=False)
    if is_a(module, "keras", "layers.Layer"):
        kept = set(map(id, module.weights))
        live = {path: each for path, each in live.items() if id(each) in kept}
    if nodes := origin(saved)["graph"]():
        if name not in nodes[0].children and name != MODEL:  # a model may have been the root itself
            raise NotFound(f"the checkpoint has no {name!r}: it has {', '.join(map(repr, nodes[0].children))}")
        root = nodes[nodes[0].children.get(name, 0)]
        reached = _by_graph(module, root, nodes)
        found = {path: reached[id(each)][1] for path, each in live.items() if id(each) in reached}
        own = f"{getattr(module, 'name', '')}/"  # a model's name is none of a layer's
        weights = {at: it.path.removeprefix(own) for at, it in live.items() if is_a(it, "keras", "Variable")}
        if weights:
            classes = {type(ours).__name__ for ours, _ in reached.values()}
            found = _by_layer_names(weights, found, _below(root, nodes), classes)
        return live, {path: node.value for path, node in found.items() if node.value is not None}
    names = {path: (each.name or "").partition(":")[0].replace("/", ".") for path, each in live.items()}
    return live, {path: saved[scoped] for path, scoped in names.items() if scoped in saved}


def _by_graph(module: Any, root: Node, nodes: Sequence[Node]) -> dict[int, tuple[Any, Node]]:
    """Each object, by its id, with the node that the same edges lead to."""
    reached = {id(module): (module, root)}
    queue = deque(reached.values())
    while queue:
        ours, theirs = queue.popleft()
        for edge, child in tensorflow.train.TrackableView.children(ours).items() if theirs.children else ():
            if id(child) not in reached and edge in theirs.children:
                reached[id(child)] = child, nodes[theirs.children[edge]]
                queue.append(reached[id(child)])
    return reached


def _below(root: Node, nodes: Sequence[Node]) -> list[Node]:
    seen, queue = set(root.children.values()), deque(root.children.values())
    while queue:
        new = set(nodes[queue.popleft()].children.values()) - seen
        seen |= new
        queue += new
    return [nodes[number] for number in seen if nodes[number].value is not None]


def _by_layer_names(
    weights: Mapping[str, str], by_edges: Mapping[str, Node], saved: Sequence[Node], classes: Collection[str]
) -> dict[str, Node]:
    """The edges to a Keras layer are its position, and that differs in a model that has only some of the layers.

    So the names that the user gave come first. Where they do not agree and the structures do, position decides.
    """
    defaults = set(map(snake_case, classes))

    def given(path: str) -> tuple[str, ...]:
        *layers, variable = path.split("/")
        return (*(it for it in layers if not class_called(it) and unnumbered(it) not in defaults), variable)

    by_ending = defaultdict[tuple[str, ...], list[Node]](list)
    for node in saved:
        names = given(node.name)
        for start in range(len(names)):
            by_ending[names[start:]].append(node)
    found = {member: node for member, node in by_edges.items() if member not in weights}
    for member, path in weights.items():
        names, placed = given(path), by_edges.get(member)
        if placed and (len(names) == 1 or given(placed.name)[-len(names) :] == names):
            found[member] = placed
        elif len(names) > 1 and len(by_ending[names]) == 1:
            found[member] = by_ending[names][0]
    uses = Counter(map(id, found.values()))
    found = {member: node for member, node in found.items() if member not in weights or uses[id(node)] == 1}
    alike = sum(len(by_ending[ending]) for ending in {given(path)[-1:] for path in weights.values()})
    is_same_structure = weights.keys() <= by_edges.keys() and alike == len(weights)
    return dict(by_edges) if is_same_structure and not weights.keys() <= found.keys() else found
