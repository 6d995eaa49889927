"""tf.Module, and whatever else TensorFlow tracks: its variables and tables by the paths that lead to them."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow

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
        weights = set(map(id, module.weights))
        live = {path: each for path, each in live.items() if id(each) in weights}
    if nodes := origin(saved)["graph"]():
        values = _by_graph(module, nodes, name)
        return live, {path: values[id(each)] for path, each in live.items() if id(each) in values}
    names = {path: (each.name or "").partition(":")[0].replace("/", ".") for path, each in live.items()}
    return live, {path: saved[scoped] for path, scoped in names.items() if scoped in saved}


def _by_graph(module: Any, nodes: Sequence[Node], name: str) -> dict[int, Any]:
    """The saved values by the ids of the objects that the same edges lead to. A model may have been the root itself."""
    if name not in nodes[0].children and name != MODEL:
        raise NotFound(f"the checkpoint has no {name!r}: it has {', '.join(map(repr, nodes[0].children))}")
    values = {}
    queue, seen = deque([(module, nodes[nodes[0].children.get(name, 0)])]), {id(module): module}
    while queue:
        ours, theirs = queue.popleft()
        if theirs.value is not None:
            values[id(ours)] = theirs.value
        for edge, child in tensorflow.train.TrackableView.children(ours).items() if theirs.children else ():
            if id(child) not in seen and edge in theirs.children:
                seen[id(child)] = child
                queue.append((child, nodes[theirs.children[edge]]))
    return values
