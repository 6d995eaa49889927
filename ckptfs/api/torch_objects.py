"""torch modules and optimizers."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ckptfs.api import fsdp_wrapper, tensors
from ckptfs.api.fetching import Stored
from ckptfs.api.frameworks import is_sharded
from ckptfs.api.loading import Finish, Loading, missing, origin, require_mapping
from ckptfs.errors import UsageError

_COMPILED = "_orig_mod"  # what torch.compile calls the module inside, in state dicts too
_WRAPPER_PREFIXES = ("module.", f"{_COMPILED}.")
# The state of torch's own optimizers that has an element for each of its parameter's.
_ELEMENTWISE = frozenset(
    {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg", "grad_avg", "acc_delta"}
    | {"sum", "ax", "prev", "step_size", "variance"}
)


def unwrapped(module: Any) -> Any:
    """The module inside DDP and torch.compile, so that its names do not depend on how it is run."""
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    compiled = dict(module.named_children()).get(_COMPILED)
    return module if compiled is None else unwrapped(compiled)


def module_state(module: Any) -> dict[str, Any]:
    return {_bare(name): value for name, value in _state_dict(unwrapped(module)).items()}


def optimizer_state(optimizer: Any, objects: Mapping[str, Any]) -> dict[str, Any]:
    """Its state dict, with names in place of the parameters' numbers where the model is saved with it."""
    if (model := fsdp_wrapper.model_of(optimizer, objects)) is not None:
        with fsdp_wrapper.sharded(model) as wrapper:
            return dict(wrapper.optim_state_dict(model, optimizer))
    state: dict[str, Any] = optimizer.state_dict()
    names = _parameter_names(optimizer, objects)
    if not names or not {"state", "param_groups"} <= state.keys():
        return state
    by_number = dict(zip(_listed(state["param_groups"]), names, strict=True))
    return {
        **state,
        "state": {by_number.get(number, number): values for number, values in state["state"].items()},
        "param_groups": [
            {**group, "params": [by_number[at] for at in group["params"]]} for group in state["param_groups"]
        ],
    }


def restore_module(wrapper: Any, saved: Any, path: str, loading: Loading) -> Finish:
    module, saved = unwrapped(wrapper), require_mapping(saved, path, "a model")
    state = _state_dict(module)
    weights = {name: value for name, value in state.items() if _is_weight(name, value)}
    if origin(saved).get("framework") in ("keras", "mxnet"):
        saved = loading.translated(saved, [tensors.borrow(*each) for each in weights.items()], None)
    elif saved and not any(_bare(name) in saved for name in state):
        for prefix in _WRAPPER_PREFIXES * 2:
            if all(str(name).startswith(prefix) for name in saved):
                saved = {name.removeprefix(prefix): value for name, value in saved.items()}
    saved = {_bare(str(name)): value for name, value in saved.items()}
    # safetensors writers keep one name of tied weights.
    places = {name: tensors.identity(value) for name, value in weights.items()}
    covered = {place for name, place in places.items() if _bare(name) in saved}
    if lacking := [name for name in state if _bare(name) not in saved and places.get(name) not in covered]:
        raise missing([f"{path}.{name}" for name in lacking])
    others = {}
    for name in (name for name in state if _bare(name) in saved):
        value = saved[_bare(name)]
        if name not in weights:
            others[name] = loading.rebuild(value, f"{path}.{name}")
        else:
            loading.fill(state[name], value, f"{path}.{name}")

    def finish() -> Any:
        # The weights are in place by now, which torch notices. This is for hooks, extra state and lazy modules.
        state.update({name: value() for name, value in others.items()})
        with fsdp_wrapper.sharded(module):
            module.load_state_dict(state)
        return wrapper

    return finish


def restore_optimizer(optimizer: Any, saved: Any, path: str, loading: Loading) -> Finish:
    saved = require_mapping(saved, path, "an optimizer", "param_groups")
    groups = saved["param_groups"]
    if len(groups) != len(optimizer.param_groups):
        count = len(optimizer.param_groups)
        raise UsageError(f"{path!r} has {count} parameter groups here, and {len(groups)} in the checkpoint")
    _check_kind(optimizer, saved, path)
    if (model := fsdp_wrapper.model_of(optimizer, loading.objects)) is not None:
        whole = loading.rebuild({**saved, "state": saved.get("state", {}), "param_groups": groups}, path)
        return lambda: _load_flattened(optimizer, model, whole())
    keys = _match(optimizer, groups, path, _parameter_names(optimizer, loading.objects))
    saved_state = {str(key): values for key, values in saved.get("state", {}).items()}
    state = {
        number: _restore_state(
            optimizer.state.get(parameter, {}), saved_state[key], parameter, f"{path}.state.{key}", loading
        )
        for number, (parameter, key) in enumerate(zip(_listed(optimizer.param_groups), keys, strict=True))
        if key in saved_state
    }
    numbers = itertools.count()
    groups = [
        {
            **{key: value for key, value in theirs.items() if key != "param_names"},
            "params": [next(numbers) for _ in ours["params"]],
        }
        for ours, theirs in zip(optimizer.param_groups, groups, strict=True)
    ]
    rest = {**{key: value for key, value in saved.items() if key != "state"}, "param_groups": groups}
    others = loading.rebuild(rest, path, {"param_groups": optimizer.param_groups})

    def finish() -> Any:
        restored = {number: {key: value() for key, value in values.items()} for number, values in state.items()}
        optimizer.load_state_dict({**others(), "state": restored})
        return optimizer

    return finish


def _check_kind(optimizer: Any, saved: Mapping[Any, Any], path: str) -> None:
    """torch takes any optimizer's state, and fails at the next step. Flags come and go with its versions."""
    settings = [key for key, it in optimizer.defaults.items() if isinstance(it, float | tuple) or type(it) is int]
    if lacking := [key for key in settings if any(key not in group for group in saved["param_groups"])]:
        raise UsageError(f"{path!r} was saved from another kind of optimizer: it lacks the setting {lacking[0]!r}")
    # These have the same settings.
    needed = "exp_inf" if type(optimizer) is torch.optim.Adamax else "exp_avg_sq"
    is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW, torch.optim.RAdam, torch.optim.Adamax)
    if is_adam and any(own and needed not in own for own in saved.get("state", {}).values()):
        raise UsageError(f"{path!r} was saved from another kind of optimizer: it lacks the state {needed!r}")


def _load_flattened(optimizer: Any, model: Any, state: dict[str, Any]) -> Any:
    with fsdp_wrapper.sharded(model) as wrapper:
        optimizer.load_state_dict(wrapper.optim_state_dict_to_load(model, optimizer, state))
    return optimizer


def _state_dict(module: Any) -> Any:
    with fsdp_wrapper.sharded(module):
        return module.state_dict()


def _restore_state(ours: Any, theirs: Any, parameter: Any, path: str, loading: Loading) -> dict[str, Finish]:
    """One parameter's state. What the optimizer has already is loaded in place, so that memory does not double."""
    planned: dict[str, Finish] = {}
    for key, value in require_mapping(theirs, path, "a parameter's state").items():
        present, is_dense = ours.get(key), isinstance(value, Stored)
        if is_dense and value.shape and _is_weight(key, present):
            loading.fill(present, value, f"{path}.{key}")
            planned[key] = loading.rebuild(present, path)
            continue
        if is_dense and key in _ELEMENTWISE and value.shape != tuple(parameter.shape):
            tensors.check_fit(parameter, value, f"{path}.{key}")
        like = parameter if is_dense and key != "step" else None
        planned[key] = loading.rebuild(value, f"{path}.{key}", like)
    return planned


def _match(optimizer: Any, groups: list[Any], path: str, names: list[str]) -> list[str]:
    """The checkpoint's key for each parameter: its name where both sides have names, and otherwise by position."""
    keys = list(_listed(groups))
    if names and all(type(key) is str for key in keys):
        known = set(keys)
        if lacking := [f"{path}.state.{name}" for name in names if name not in known]:
            raise missing(lacking)
        return names
    ours, theirs = ([len(group["params"]) for group in each] for each in (optimizer.param_groups, groups))
    if ours != theirs:
        raise UsageError(f"{path!r} has groups of {ours} parameters here, and of {theirs} in the checkpoint")
    return list(map(str, keys))


def _parameter_names(optimizer: Any, objects: Mapping[str, Any]) -> list[str]:
    """The name of each of its parameters, or nothing unless the modules among `objects` have them all."""
    wanted = [id(parameter) for parameter in _listed(optimizer.param_groups)]
    modules = {
        label: {id(parameter): _bare(name) for name, parameter in unwrapped(each).named_parameters()}
        for label, each in objects.items()
        if isinstance(each, torch.nn.Module)
    }
    whole = [own for own in modules.values() if own.keys() >= set(wanted)]
    if len(set(wanted)) < len(wanted) or not whole:
        return []
    return [whole[0][key] for key in wanted]


def _listed(groups: list[Any]) -> Iterator[Any]:
    return (parameter for group in groups for parameter in group["params"])


def _is_weight(name: str, value: Any) -> bool:
    """Whether a value is a tensor whose shape the checkpoint must have."""
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return False
    return (is_sharded(value) or not value.is_sparse) and not name.endswith("_extra_state")


def _bare(name: str) -> str:
    return name.replace(f"{_COMPILED}.", "")
