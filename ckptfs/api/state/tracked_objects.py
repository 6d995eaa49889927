"""Walks the objects that TensorFlow tracks below a module, which may be Keras layers and optimizers too."""

from collections import deque
from typing import Any

from ckptfs.api.state.frameworks import is_a, is_hash_table, is_variable
from ckptfs.catalog.escapes import free_name
from ckptfs.errors import UsageError


def members(module: Any, whole_keras: bool = True) -> dict[str, Any]:
    """What holds state below `module`. With `whole_keras`, a Keras layer or optimizer is one member."""
    import tensorflow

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
        if hasattr(node, "get_slot_names"):  # no edge leads to its slots, and it makes them only when it steps
            raise UsageError(
                f"{path!r} is an optimizer of TensorFlow 1 or Keras 2: only those of Keras 3 are supported"
            )
        children = tensorflow.train.TrackableView.children(node)
        for edge in sorted(children, key=lambda edge: edge.startswith("_")):  # `w` keeps its name beside `_w`
            child = children[edge]
            is_counter = edge == "save_counter" and isinstance(node, tensorflow.train.Checkpoint)
            if not is_counter and (id(child) not in seen or (whole_keras and is_variable(child))):  # under each name
                seen[id(child)] = child
                queue.append((f"{path}.{edge.lstrip('_')}".lstrip("."), child))
    return found
