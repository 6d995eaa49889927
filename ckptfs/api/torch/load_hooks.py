"""torch modules that adapt what they load: their hooks rename entries, or they resize their buffers."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ckptfs.api.state.frameworks import is_sharded
from ckptfs.api.torch import fsdp_wrapper


def adapting(module: Any, misfits: list[str]) -> dict[str, Any]:
    """The outermost module above each misfit that may adapt it, by its prefix. Empty unless all of them have one."""
    if not misfits or fsdp_wrapper.is_in(module):
        return {}
    able = {name + "." * bool(name): it for name, it in module.named_modules(remove_duplicate=False) if _adapts(it)}
    prefixes = [next((prefix for prefix in able if name.startswith(prefix)), None) for name in misfits]
    return {} if None in prefixes else {prefix: it for prefix, it in able.items() if prefix in prefixes}


def trial_load(modules: Mapping[str, Any], state: Mapping[str, Any]) -> list[str]:
    """Loads `state` into a copy of the modules, whose parameters take no memory. Gives the names that they miss."""
    holder = torch.nn.Module()
    holder._modules = {prefix[:-1]: module for prefix, module in modules.items()}
    root = modules.get("", holder)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of each copy into such a parameter
        return list(copy.deepcopy(root, dict(_placeholders(root))).load_state_dict(state, strict=False).missing_keys)


def _adapts(module: Any) -> bool:
    has_own = type(module)._load_from_state_dict is not torch.nn.Module._load_from_state_dict
    return bool(has_own or module._load_state_dict_pre_hooks) and not any(map(is_sharded, module.parameters()))


def _placeholders(root: Any) -> Iterator[tuple[int, Any]]:
    """Cheap substitutes for parameters, and for the lazy and the computed tensors that deepcopy refuses."""
    for module in root.modules():
        for each in (*module._parameters.values(), *module._buffers.values(), *vars(module).values()):
            if torch.nn.parameter.is_lazy(each):
                yield id(each), type(each)()
            elif isinstance(each, torch.nn.Parameter):
                yield id(each), torch.nn.Parameter(torch.empty_like(each, device="meta"), each.requires_grad)
            elif isinstance(each, torch.Tensor) and not each.is_leaf:
                yield id(each), each.detach().clone()
