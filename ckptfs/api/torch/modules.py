"""torch modules and optimizers."""

import copy
import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from ckptfs.api.state import tensors
from ckptfs.api.state.frameworks import is_sharded
from ckptfs.api.state.load_plan import Finish, LoadPlan, missing, origin, require_mapping
from ckptfs.api.state.tensor_fetch import StoredTensor
from ckptfs.api.steps.framework_files import EXTRA_STATE
from ckptfs.api.torch import fsdp_wrapper, load_hooks, parameter_names
from ckptfs.api.torch.parameter_names import WRAPPER_PREFIXES, bare, listed, unwrapped
from ckptfs.errors import UsageError

# The state of torch's own optimizers that has an element for each of its parameter's.
_ELEMENTWISE = frozenset(
    {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg", "grad_avg", "acc_delta"}
    | {"sum", "ax", "prev", "step_size", "variance"}
)


def module_state(module: Any) -> dict[str, Any]:
    return {bare(name): value for name, value in _state_dict(unwrapped(module)).items()}


def optimizer_state(optimizer: Any, objects: Mapping[str, Any]) -> dict[str, Any]:
    """Its state dict, with names in place of the parameters' numbers where the model is saved with it."""
    holders = parameter_names.holders(objects)
    if (model := fsdp_wrapper.model_of(optimizer, holders)) is not None:
        with fsdp_wrapper.sharded(model) as wrapper:
            return dict(wrapper.optim_state_dict(model, optimizer))
    state: dict[str, Any] = optimizer.state_dict()
    namings = parameter_names.namings(optimizer, holders)
    if not namings or not {"state", "param_groups"} <= state.keys():
        return state
    by_number = dict(zip(listed(state["param_groups"]), namings[0], strict=True))
    return {
        **state,
        "state": {by_number.get(number, number): values for number, values in state["state"].items()},
        "param_groups": [
            {**group, "params": [by_number[at] for at in group["params"]]} for group in state["param_groups"]
        ],
    }


def restore_module(wrapper: Any, saved: Any, path: str, loading: LoadPlan) -> Finish:
    module, saved = unwrapped(wrapper), require_mapping(saved, path, "a model")
    state = _state_dict(module)
    weights = {name: value for name, value in state.items() if _is_weight(name, value)}
    if origin(saved).get("framework") in ("keras", "mxnet"):
        saved = loading.translated(saved, [tensors.borrow(*each) for each in weights.items()], None)
    elif saved and not any(bare(name) in saved for name in state):
        for prefix in WRAPPER_PREFIXES * 2:
            if all(str(name).startswith(prefix) for name in saved):
                saved = {name.removeprefix(prefix): value for name, value in saved.items()}
    saved = {bare(str(name)): value for name, value in saved.items()}
    # safetensors writers keep one name of tied weights.
    places = {name: tensors.identity(value) for name, value in weights.items()}
    covered = {place for name, place in places.items() if bare(name) in saved}
    found = {name: saved[bare(name)] for name in state if bare(name) in saved}
    lacking = [name for name in state if name not in found and places.get(name) not in covered]
    misshapen = [it for it in weights if it in found and getattr(found[it], "shape", None) != tuple(weights[it].shape)]
    adapting = load_hooks.adapting(module, lacking + misshapen)
    if lacking and not adapting:
        raise missing([f"{path}.{name}" for name in lacking])
    for name in (name for name in weights if name in found and not (adapting and name in misshapen)):
        loading.fill(weights[name], found[name], f"{path}.{name}")
    given = {name: value for name, value in found.items() if name not in weights}
    names = {bare(name): name for name in state}
    for prefix in adapting:  # they get new tensors, since a hook may hand one weight's value to another
        start = bare(prefix)
        given |= {names.get(it, prefix + it.removeprefix(start)): saved[it] for it in saved if it.startswith(start)}
    given = {name: _as_torch(name, value) for name, value in given.items()}
    for name in lacking:
        del state[name]
    if adapting:
        _trial_load(adapting, state, given, path, loading)
    others = loading.rebuild(given, path)

    def finish() -> Any:
        # The weights are in place by now, which torch notices. This is for hooks, extra state and lazy modules.
        state.update(others())
        with fsdp_wrapper.sharded(module):
            module.load_state_dict(state, **({"strict": False} if adapting else {}))
        return wrapper

    return finish


def restore_optimizer(optimizer: Any, saved: Any, path: str, loading: LoadPlan) -> Finish:
    saved = require_mapping(saved, path, "an optimizer", "param_groups")
    groups = saved["param_groups"]
    if len(groups) != len(optimizer.param_groups):
        count = len(optimizer.param_groups)
        raise UsageError(f"{path!r} has {count} parameter groups here, and {len(groups)} in the checkpoint")
    _check_kind(optimizer, saved, path)
    holders = parameter_names.holders(loading.objects)
    if (model := fsdp_wrapper.model_of(optimizer, holders)) is not None:
        names = fsdp_wrapper.names(model, listed(optimizer.param_groups))
        parameter_names.check_groups(optimizer, groups, names, list(listed(groups)), path)
        whole = loading.rebuild({**saved, "state": saved.get("state", {}), "param_groups": groups}, path)
        return lambda: _load_flattened(optimizer, model, whole())
    keys = parameter_names.match(optimizer, groups, path, holders)
    saved_state = {str(key): values for key, values in saved.get("state", {}).items()}
    state = {
        number: _restore_state(
            optimizer.state.get(parameter, {}), saved_state[key], parameter, f"{path}.state.{key}", loading
        )
        for number, (parameter, key) in enumerate(zip(listed(optimizer.param_groups), keys, strict=True))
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


def _as_torch(name: str, value: Any) -> Any:
    """Marks a saved tensor to be read as torch's. Only extra state can be an array of another kind."""
    return replace(value, kind="torch") if isinstance(value, StoredTensor) and not name.endswith(EXTRA_STATE) else value


def _trial_load(modules: Mapping[str, Any], state: Any, given: dict[str, Any], path: str, loading: LoadPlan) -> None:
    """Loads into a copy first: only the modules' own code can tell whether they accept entries that do not fit."""
    trial, state = LoadPlan(loading.fetch.separate()), copy.copy(state)
    entries = trial.rebuild(given, path)
    trial.run()
    state.update(entries())
    try:
        lacking = load_hooks.trial_load(modules, state)
    except Exception as error:
        reason = " ".join(str(error).removeprefix("Error(s) in loading state_dict for Module:").split())
        raise UsageError(f"{path!r} does not fit the checkpoint, and does not adapt it: {reason[:500]}") from error
    if lacking:
        raise missing([f"{path}.{name}" for name in dict.fromkeys(lacking)])


def _check_kind(optimizer: Any, saved: Mapping[Any, Any], path: str) -> None:
    """Refuses another kind of optimizer's state, which torch would take. Flags vary by version, so none counts."""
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


def _restore_state(ours: Any, theirs: Any, parameter: Any, path: str, loading: LoadPlan) -> dict[str, Finish]:
    """One parameter's state. What the optimizer has already is loaded in place, so that memory does not double."""
    planned: dict[str, Finish] = {}
    for key, value in require_mapping(theirs, path, "a parameter's state").items():
        present, is_dense = ours.get(key), isinstance(value, StoredTensor)
        if is_dense and value.shape and _is_weight(key, present):
            loading.fill(present, value, f"{path}.{key}")
            planned[key] = loading.rebuild(present, path)
            continue
        like = parameter if is_dense and key != "step" and not torch.nn.parameter.is_lazy(parameter) else None
        if like is not None and key in _ELEMENTWISE and value.shape != tuple(like.shape):
            tensors.check_fit(like, value, f"{path}.{key}")
        planned[key] = loading.rebuild(value, f"{path}.{key}", like)
    return planned


def _is_weight(name: str, value: Any) -> bool:
    """Whether a value is a tensor whose shape the checkpoint must have."""
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return False
    return (is_sharded(value) or not value.is_sparse) and not name.endswith(EXTRA_STATE)
