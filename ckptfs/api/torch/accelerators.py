"""The random generators of torch's accelerators, saved and restored without initialising any."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch


def states() -> dict[str, Any]:
    """Return, for each kind of accelerator that is in use, the state of every device and which is the current one."""
    return {
        kind: {
            "current": _current(module),
            "devices": [bytes(module.get_rng_state(index).tolist()) for index in range(module.device_count())],
        }
        for kind, module in _modules()
        if _is_initialised(module) and module.device_count()
    }


def restore(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Restore the devices that this machine has, and return the states that wait for their accelerator's first use."""
    deferred = {}
    for kind, module in _modules():
        if kind not in saved or not (count := module.device_count()):
            continue
        devices = dict(enumerate(saved[kind]["devices"]))
        if _is_initialised(module):  # a rank may have got another device than it had
            before, now = saved[kind]["current"], _current(module)
            devices[before], devices[now] = devices.get(now, devices[before]), devices[before]
        else:
            deferred[kind] = saved[kind]
            _queue_seeds_first(module)
        for index, state in devices.items():
            if index < count:
                module.set_rng_state(as_tensor(state), index)
    return deferred


def as_tensor(state: bytes) -> torch.Tensor:
    return torch.tensor(list(state), dtype=torch.uint8, device="cpu")


def _modules() -> Iterator[tuple[str, Any]]:
    for kind in ("cuda", "xpu", "mps", "mtia", torch._C._get_privateuse1_backend_name()):
        if hasattr(module := getattr(torch, kind, None), "get_rng_state"):
            yield kind, module


def _is_initialised(module: Any) -> bool:
    """MPS has no such step."""
    return not hasattr(module, "is_initialized") or bool(module.is_initialized())


def _current(module: Any) -> int:
    return int(module.current_device()) if hasattr(module, "current_device") else 0


def _queue_seeds_first(module: Any) -> None:
    """Keep an earlier `torch.manual_seed` from undoing the restore.

    torch puts off both until the accelerator's first use, and then runs seeds last, whichever was called first.
    """
    if hasattr(module, "_lazy_seed_tracker") and hasattr(module, "_queued_calls"):
        module._queued_calls.extend(filter(None, module._lazy_seed_tracker.get_calls()))
        module._lazy_seed_tracker = type(module._lazy_seed_tracker)()
    else:
        module.init()
