"""Keras 3 optimizers. Their state goes by position, so a load checks that they train the same weights in order."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras

from ckptfs.adapters.keras.builtin_layers import unnumbered
from ckptfs.api.keras.models import is_reordered
from ckptfs.api.keras.weight_matching import Naming, is_moved_in_list
from ckptfs.api.state import tensors
from ckptfs.api.state.encoding import ORIGIN
from ckptfs.api.state.frameworks import is_a
from ckptfs.api.state.load_plan import Finish, LoadPlan, origin, require_mapping
from ckptfs.api.state.tensor_fetch import StoredTensor
from ckptfs.api.state.tracked_objects import members
from ckptfs.catalog.escapes import free_name
from ckptfs.errors import UsageError

_IN_FILE = ("optimizer/vars", "optimizer/inner_optimizer/vars")


def optimizer_state(optimizer: Any, objects: Mapping[str, Any]) -> dict[str, Any]:
    state: dict[str, Any] = {}
    for variable in optimizer.variables:
        state[free_name(variable.name, state)] = variable
    own, *inner = ({"class": type(each).__name__, "settings": settings(each)} for each in nested(optimizer))
    about = {"framework": "keras", "built": optimizer.built, **own, "inner": inner}
    if optimizer.built:
        places = {id(it): [label, at] for label, model in _models(objects) for at, it in enumerate(_weights(model))}
        about["paths"] = [getattr(each, "path", "") for each in optimizer._trainable_variables]
        about["places"] = [places.get(id(each)) for each in optimizer._trainable_variables]
    return {**state, ORIGIN: about}


def restore_optimizer(optimizer: Any, saved: Any, path: str, loading: LoadPlan) -> Finish:
    saved = require_mapping(saved, path, "an optimizer")
    about, models = origin(saved), dict(_models(loading.objects))
    _check_kind(optimizer, about, path)
    values = _values(saved, about)
    trial, trained = optimizer, None
    if not optimizer.built:
        # Building cannot be undone, so a copy shows first whether the checkpoint fits.
        trial = type(optimizer).from_config(optimizer.get_config())
        _set_up(trial, about)
        if about.get("built", len(values) > len(trial.variables)):
            trained = _trained(optimizer, models, about, path)
            trial.build(trained)
    if len(trial.variables) != len(values):
        raise UsageError(f"{path!r} has {len(trial.variables)} variables here, and {len(values)} in the checkpoint")
    if trial.built:
        _check_order(trial._trainable_variables, models, about, path)
    arrays = [
        loading.fetch.array(tensors.check_fit(variable, value, f"{path}.{variable.name}"))
        for variable, value in zip(trial.variables, values, strict=True)
    ]

    def finish() -> Any:
        _set_up(optimizer, about)
        if trained is not None:
            optimizer.build(trained)
        for variable, array in zip(optimizer.variables, arrays, strict=True):
            variable.assign(array)
        return optimizer

    return finish


def nested(optimizer: Any) -> list[Any]:
    """The optimizer, followed by the inner one if it is a LossScaleOptimizer."""
    return [optimizer, *filter(None, [getattr(optimizer, "inner_optimizer", None)])]


def settings(optimizer: Any) -> dict[str, Any]:
    """Its scalar settings, but for the learning rate, which is a variable or a schedule."""
    config = optimizer.get_config().items()
    return {key: it for key, it in config if (it is None or type(it) in (bool, int, float)) and key != "learning_rate"}


def _set_up(optimizer: Any, about: Mapping[str, Any]) -> None:
    for ours, theirs in zip(nested(optimizer), [about, *about.get("inner", ())], strict=False):
        config = ours.get_config()
        for key, value in theirs.get("settings", {}).items():
            if config.get(key, value) != value:
                setattr(ours, key, value)


def _check_kind(optimizer: Any, about: Mapping[str, Any], path: str) -> None:
    """Refuses another class of optimizer. Keras' own files have only its name, which by default is its class's."""
    known = {name.lower(): kind for name, kind in vars(keras.optimizers).items() if isinstance(kind, type)}
    names = (about.get("detail") or {}).get("names", {})
    described = [about, *about.get("inner", ())]
    for at, ours in enumerate(nested(optimizer)):
        kind = type(ours).__name__
        called = known.get(unnumbered(names.get(_IN_FILE[at], "")).replace("_", "").lower(), object)
        is_same = isinstance(ours, called) and all(it.get("class", kind) == kind for it in described[at : at + 1])
        if about.get("framework") != "keras" or not is_same:
            raise UsageError(f"{path!r} was not saved from a Keras {kind}, and optimizers are not translated")


def _values(saved: Mapping[str, Any], about: Mapping[str, Any]) -> list[StoredTensor]:
    """This optimizer's variables. Keras' own files also have those of optimizers that it or the model holds."""
    values = {name: value for name, value in saved.items() if isinstance(value, StoredTensor)}
    label = (about.get("detail") or {}).get("names", {}).get(_IN_FILE[0])
    own = [value for name, value in values.items() if name.rpartition(".")[0] == label]
    return own or list(values.values())


def _models(value: Any, label: str = "") -> Iterator[tuple[str, Any]]:
    """The Keras layers among the objects of a call, however they are nested, and a list of each module's variables."""
    if isinstance(value, keras.layers.Layer):
        yield label, value
    elif isinstance(value, Mapping | list | tuple):
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _models(each, f"{label}.{key}")
    elif is_a(value, "tensorflow", "Module", "train.Checkpoint", "Variable"):
        found = members(value)
        yield from ((f"{label}.{name}", it) for name, it in found.items() if isinstance(it, keras.layers.Layer))
        if variables := [it for it in found.values() if is_a(it, "tensorflow", "Variable")]:
            yield label, list({id(it): it for it in variables}.values())


def _weights(model: Any) -> Sequence[Any]:
    return model if isinstance(model, list) else list(model.weights)


def _at_places(models: Mapping[str, Any], about: Mapping[str, Any]) -> list[Any]:
    """The live weights at the positions of those that the saved optimizer trained, if all are in this call."""
    weights = functools.cache(lambda label: _weights(models.get(label, [])))
    places = about.get("places", ())
    is_here = all(place and place[1] < len(weights(place[0])) for place in places)
    return [weights(label)[at] for label, at in places] if is_here else []


def _trained(optimizer: Any, models: Mapping[str, Any], about: Mapping[str, Any], path: str) -> list[Any]:
    owners = [each for each in models.values() if getattr(each, "optimizer", None) is optimizer]
    if not owners and (before := _at_places(models, about)):
        return before
    if len(owners := owners or list(models.values())) != 1:
        raise UsageError(f"{path!r} is not built: load it with the one model that it trains, or call its build() first")
    (owner,) = owners
    return [each for each in owner if each.trainable] if isinstance(owner, list) else list(owner.trainable_variables)


def _check_order(trained: Sequence[Any], models: Mapping[str, Any], about: Mapping[str, Any], path: str) -> None:
    layers = [model for model in models.values() if not isinstance(model, list)]
    naming = Naming(each for model in layers for each in model._flatten_layers())
    ours = [getattr(each, "path", "") for each in trained]
    others = [each.path for model in layers for each in model.weights]
    now, before = [id(each) for each in trained], [id(each) for each in _at_places(models, about)]
    owners = [model for model in layers if "detail" in about and set(now) <= set(map(id, model.weights))]
    if (
        is_moved_in_list(ours, about.get("paths", ()), others, naming)
        or (now != before and sorted(now) == sorted(before))
        or any(is_reordered(model, about["detail"]) for model in owners)
    ):
        raise UsageError(f"{path!r} trains other weights here than in the checkpoint, or in another order")
