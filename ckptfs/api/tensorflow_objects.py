"""tf.Module, and whatever else TensorFlow tracks: its variables and tables by the paths that lead to them."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import tensorflow

from ckptfs.api.frameworks import is_a, is_hash_table, is_variable
from ckptfs.tree.escapes import free_name


def members(module: Any, whole_keras: bool = True) -> dict[str, Any]:
    """What holds state below `module`. With `whole_keras`, a Keras layer or optimizer is one member."""
    found: dict[str, Any] = {}
    queue, seen = deque([("", module)]), {id(module): module}
    while queue:
        path, node = queue.popleft()
        is_whole = whole_keras and is_a(node, "keras", "layers.Layer", "optimizers.Optimizer")
        if is_variable(node) or is_hash_table(node) or is_whole:
            found[free_name(path, found)] = node
            continue
        for edge, child in tensorflow.train.TrackableView.children(node).items():
            if id(child) not in seen and edge != "save_counter":
                seen[id(child)] = child
                queue.append((f"{path}.{edge.lstrip('_')}".lstrip("."), child))
    return found


def from_bundle(module: Any, saved: Mapping[str, Any], name: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The members of `module`, and what a TensorFlow checkpoint has for each, under the names that models/ shows."""
    live = members(module, whole_keras=False)
    found: dict[str, Any] = {}
    if is_a(module, "keras", "layers.Layer"):
        weights = set(map(id, module.weights))
        live = {path: each for path, each in live.items() if id(each) in weights}
    for path, member in live.items():
        scoped = (getattr(member, "path", None) or member.name or "").partition(":")[0].replace("/", ".")
        for key in (f"{name}.{path}", path, f"{name}.{scoped}", scoped):
            if is_hash_table(member) and f"{key}.keys" in saved:
                found.setdefault(path, {"keys": saved[f"{key}.keys"], "values": saved.get(f"{key}.values")})
            elif key in saved:
                found.setdefault(path, saved[key])
    return live, found
