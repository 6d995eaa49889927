"""Tells whose an object is without importing anything: it cannot be of a framework that is not loaded."""

import functools
import sys


def is_a(value: object, module: str, *classes: str) -> bool:
    """Whether `value` is of one of `module`'s classes, such as "nn.Module"."""
    loaded = sys.modules.get(module)
    return bool(loaded) and any(isinstance(value, functools.reduce(getattr, at.split("."), loaded)) for at in classes)  # type: ignore[arg-type]


def is_sharded(value: object) -> bool:
    return is_a(value, "torch.distributed.tensor", "DTensor")


def is_variable(value: object) -> bool:
    return is_a(value, "keras", "Variable") or is_a(value, "tensorflow", "Variable")


def is_hash_table(value: object) -> bool:
    return all(callable(getattr(value, method, None)) for method in ("export", "insert", "remove"))


def ranks() -> tuple[int, int]:
    """This process's rank under torch.distributed, and the world size."""
    group = sys.modules.get("torch.distributed")
    if group and group.is_available() and group.is_initialized():
        return group.get_rank(), group.get_world_size()
    return 0, 1
