"""Tells which framework an object is from without importing any: it cannot be of a framework that is not loaded."""

import functools
import sys
from collections.abc import Sequence
from operator import attrgetter
from types import ModuleType
from typing import Any

_OLDER_SHARDS = "torch.distributed._shard.sharded_tensor"


def is_a(value: object, module: str, *classes: str) -> bool:
    """Whether `value` is of one of `module`'s classes, such as "nn.Module"."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, _classes(loaded, classes))


@functools.cache
def _classes(module: ModuleType, names: tuple[str, ...]) -> Any:
    return attrgetter(*names)(module)


def is_sharded(value: object) -> bool:
    return is_a(value, "torch.distributed.tensor", "DTensor") or is_a(value, _OLDER_SHARDS, "ShardedTensor")


def shards(tensor: Any) -> list[tuple[Any, Sequence[int]]]:
    """This rank's parts of a sharded tensor, each with its corner."""
    if is_a(tensor, _OLDER_SHARDS, "ShardedTensor"):
        return [(shard.tensor, shard.metadata.shard_offsets) for shard in tensor.local_shards()]
    local = tensor.detach().to_local()
    return [(local, tensor.__create_chunk_list__()[0].offsets)] if local.numel() else []


def is_variable(value: object) -> bool:
    return is_a(value, "keras", "Variable") or is_a(value, "tensorflow", "Variable")


def is_keras_optimizer(value: object) -> bool:
    return is_a(value, "keras", "optimizers.Optimizer")


def is_hash_table(value: object) -> bool:
    return all(callable(getattr(value, method, None)) for method in ("export", "insert", "remove"))


def ranks() -> tuple[int, int]:
    """This process's rank under torch.distributed, and the world size."""
    group = sys.modules.get("torch.distributed")
    if group and group.is_available() and group.is_initialized():
        return group.get_rank(), group.get_world_size()
    return 0, 1
