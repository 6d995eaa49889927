"""The object graph of a TensorFlow checkpoint, by which TensorFlow itself matches variables."""

from dataclasses import dataclass
from typing import Any

import msgspec

from ckptfs.adapters.containers.protobuf_wire import Message
from ckptfs.adapters.layout import Checkpoint, Part
from ckptfs.adapters.tensorflow import strings
from ckptfs.adapters.tensorflow.dense_tables import BUCKETS
from ckptfs.adapters.tensorflow.index_file import Bundle
from ckptfs.api.state.tensor_fetch import locate
from ckptfs.catalog.step import Step

_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"


@dataclass(frozen=True, eq=False)
class GraphNode:
    children: dict[str, int]  # places in the list of nodes, whose first is the root
    value: Any  # a variable's StoredTensor, a table's keys and values, or None
    name: str  # that a variable had in its program


def read(step: Step, checkpoint: Checkpoint) -> list[GraphNode]:
    """No nodes for a checkpoint of TensorFlow 1, which has only names."""
    index = next(name for name in checkpoint.files if name.endswith(".index"))
    bundle = msgspec.convert(step.reader.contents.layout(step.files[index].content).detail, Bundle)
    parts = {
        entry.key: Part(
            it.offset, it.length, f"{index.removesuffix('.index')}.data-{it.shard:05}-of-{bundle.shards:05}"
        )
        for entry in bundle.entries
        for it in entry.pieces[:1]
    }
    if _GRAPH not in parts:
        return []
    shown = (tensor for group in step.grouping.groups.values() for tensor in group.tensors.values())
    placed = {(part.file, part.offset, part.length): tensor for tensor in shown for part in tensor.parts}

    def stored(key: str) -> Any:
        tensor = placed.get((part.file, part.offset, part.length)) if (part := parts.get(key)) else None
        return tensor and locate(step, tensor)

    def node(record: Message) -> GraphNode:
        key, name = next(((attribute.text(3), attribute.text(2)) for attribute in record.messages(2)), ("", ""))
        keys, values = stored(f"{key}-keys"), stored(f"{key}-values")
        children = {child.text(2): child.number(1) for child in record.messages(1)}
        if not keys:
            return GraphNode(children, stored(key), name)
        prefix = BUCKETS if keys.array.name.endswith(f"{BUCKETS}keys") else ""
        return GraphNode(children, {f"{prefix}keys": keys, f"{prefix}values": values}, name)

    file = step.open_file(parts[_GRAPH].file)
    start, stop = strings.boundaries(file, parts[_GRAPH], 1).tolist()
    return [node(record) for record in Message(file.read(start, stop - start)).messages(1)]
