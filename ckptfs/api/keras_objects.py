"""Keras 3 models and optimizers. Weights are named and matched as in Keras' own files."""

import functools
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import keras
from keras.src.saving.keras_saveable import KerasSaveable
from keras.src.saving.saving_lib import _walk_saveable

from ckptfs.adapters import keras_weights
from ckptfs.adapters.keras_layers import Spec, load_spec
from ckptfs.adapters.keras_variables import class_called, snake_case, unnumbered
from ckptfs.adapters.layout import Tensor
from ckptfs.api import tensors
from ckptfs.api.fetching import Stored
from ckptfs.api.loading import Finish, Loading, missing, origin, require_mapping
from ckptfs.api.values import ORIGIN
from ckptfs.errors import UsageError
from ckptfs.tree.escapes import free_name


@dataclass(frozen=True)
class _Survey:
    """A live model, as the Keras adapter would describe its file."""

    owners: dict[str, tuple[Any, dict[str, Any]]]  # by the path of their `vars`: a layer, and its values by key
    values: dict[str, Any]  # by name
    detail: dict[str, Any]


def model_state(model: Any) -> dict[str, Any]:
    survey = _survey(model)
    seeds = [keras.ops.convert_to_numpy(each).tolist() for each in _seeds(model)]
    # As text, since a layer's configuration may hold anything that Keras can write as JSON.
    about: dict[str, Any] = {"framework": "keras", "described": json.dumps(survey.detail), "seeds": seeds}
    if adapted := {name: {it.name: it for it in layer.weights} for name, layer in _with_lora(survey).items()}:
        about["lora"] = adapted
    return {**survey.values, ORIGIN: about}


def optimizer_state(optimizer: Any) -> dict[str, Any]:
    state: dict[str, Any] = {}
    for variable in optimizer.variables:
        state[free_name(variable.name, state)] = variable
    config = optimizer.get_config()
    settings = {key: value for key, value in config.items() if value is None or type(value) in (bool, int, float)}
    settings.pop("learning_rate", None)  # a variable, unless it is a schedule
    about = {"framework": "keras", "class": type(optimizer).__name__, "built": optimizer.built, "settings": settings}
    return {**state, ORIGIN: about}


def restore_model(model: Any, saved: Any, path: str, loading: Loading) -> Finish:
    saved, survey = require_mapping(saved, path, "a model"), _survey(model)
    theirs, pairs = origin(saved), {}
    if theirs.get("framework") != "keras":
        template = [tensors.borrow(name, tensors.value_of(value)) for name, value in survey.values.items()]
        found: Mapping[str, Any] = loading.translated(saved, template, survey.detail)
    else:
        pairs = _match(survey.detail, theirs["detail"], model)
        found = {name: saved[other] for name, other in pairs.items() if other in saved}
    if lacking := [f"{path}.{name}" for name in survey.values if name not in found]:
        raise missing(lacking)
    arrays = {
        survey.detail["datasets"][name]: loading.fetch.array(tensors.check_fit(value, found[name], f"{path}.{name}"))
        for name, value in survey.values.items()
    }
    seeds = _seeds(model) if len(_seeds(model)) == len(theirs.get("seeds", ())) else []
    unmerged = []
    for name, layer in _with_lora(survey).items():
        weights = theirs.get("lora", {}).get(pairs.get(name))
        for each in layer.weights:
            if weights:
                stored = tensors.check_fit(each, weights.get(each.name), f"{path}.{layer.name}.{each.name}")
                unmerged.append((each, loading.fetch.array(stored)))
            elif each.name.startswith("lora_") and each.name.endswith("_a"):
                unmerged.append((each, keras.ops.convert_to_numpy(each).copy()))

    def finish() -> Any:
        for place, (layer, own) in survey.owners.items():
            if own:
                layer.load_own_variables({key: arrays.pop(f"{place}/{key}") for key in own})
        for variable, array in unmerged:
            variable.assign(array)
        for variable, seed in zip(seeds, theirs.get("seeds", ()), strict=False):
            variable.assign(keras.ops.convert_to_tensor(seed, variable.dtype))
        return model

    return finish


def restore_optimizer(optimizer: Any, saved: Any, path: str, loading: Loading) -> Finish:
    saved = require_mapping(saved, path, "an optimizer")
    about, kind = origin(saved), type(optimizer)
    if about.get("framework") != "keras" or about.get("class", kind.__name__) != kind.__name__:
        raise UsageError(f"{path!r} was not saved from a Keras {kind.__name__}, and optimizers are not translated")
    values = [value for value in saved.values() if isinstance(value, Stored)]
    config = optimizer.get_config()
    settings = {key: value for key, value in about.get("settings", {}).items() if key in config}
    trial, trained = optimizer, None
    if not optimizer.built:
        # Building cannot be undone, so a copy shows first whether the checkpoint fits.
        trial = kind.from_config(config | settings)
        if about.get("built", len(values) > len(trial.variables)):
            trained = _trained(optimizer, loading.objects, path)
            trial.build(trained)
    if len(trial.variables) != len(values):
        raise UsageError(f"{path!r} has {len(trial.variables)} variables here, and {len(values)} in the checkpoint")
    arrays = [
        loading.fetch.array(tensors.check_fit(variable, value, f"{path}.{variable.name}"))
        for variable, value in zip(trial.variables, values, strict=True)
    ]

    def finish() -> Any:
        for key, value in settings.items():
            if config[key] != value:
                setattr(optimizer, key, value)
        if trained is not None:
            optimizer.build(trained)
        for variable, array in zip(optimizer.variables, arrays, strict=True):
            variable.assign(array)
        return optimizer

    return finish


def _trained(optimizer: Any, objects: Mapping[str, Any], path: str) -> list[Any]:
    models = [each for each in objects.values() if hasattr(each, "trainable_variables")]
    owners = [each for each in models if getattr(each, "optimizer", None) is optimizer] or models
    if len(owners) != 1:
        raise UsageError(f"{path!r} is not built: load it with the one model that it trains, or call its build() first")
    return list(owners[0].trainable_variables)


def _with_lora(survey: _Survey) -> dict[str, Any]:
    """The layers with LoRA, each by the name of its first value.

    Keras saves them merged, and a load sets both factors to zero, where they get no gradient ever again.
    """
    names = {path: name for name, path in survey.detail["datasets"].items()}
    return {
        names[f"{place}/{next(iter(own))}"]: layer
        for place, (layer, own) in survey.owners.items()
        if own and getattr(layer, "lora_enabled", False)
    }


def _seeds(model: Any) -> list[Any]:
    """The state of dropout and the like, which Keras' own files leave out."""
    weights = set(map(id, model.weights))
    return [variable for variable in model.variables if id(variable) not in weights]


def _survey(model: Any) -> _Survey:
    if not model.built:
        raise UsageError(f"the Keras model {model.name!r} is not built: call it on some data first")
    owners: dict[str, tuple[Any, dict[str, Any]]] = {}
    for path, layer in _walk(model, (), set()):
        own: dict[str, Any] = {}
        if hasattr(layer, "save_own_variables"):
            layer.save_own_variables(own)
            owners["/".join((*path, "vars"))] = layer, own
    values = {f"{place}/{key}": value for place, (_, own) in owners.items() for key, value in own.items()}
    listed = [
        Tensor("", path, tensors.dtype_of(tensors.value_of(it)), tuple(it.shape), ()) for path, it in values.items()
    ]
    names = {place: str(getattr(layer, "name", "")) for place, (layer, _) in owners.items()}
    layout = keras_weights.describe(listed, names, _spec(model))
    named = {tensor.name: path for tensor, path in zip(layout.tensors, layout.detail["paths"], strict=True)}
    return _Survey(owners, {name: values[path] for name, path in named.items()}, layout.detail | {"datasets": named})


def _spec(model: Any) -> Spec:
    try:
        return load_spec(json.dumps(keras.saving.serialize_keras_object(model)))
    except (NotImplementedError, TypeError, ValueError):  # a subclassed model need not have a configuration
        return Spec()


def _walk(node: Any, path: tuple[str, ...], seen: set[int]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each object that a weights file has a group for, but for optimizers and metrics."""
    if id(node) in seen or isinstance(node, keras.optimizers.Optimizer | keras.metrics.Metric):
        return
    seen.add(id(node))
    yield path, node
    for attribute, child in _walk_saveable(node):
        yield from _walk_child(child, (*path, attribute), seen)


def _walk_child(child: Any, path: tuple[str, ...], seen: set[int]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(child, KerasSaveable):
        yield from _walk(child, path, seen)
    elif isinstance(child, list | tuple | dict):
        counts: Counter[str] = Counter()
        for item in child.values() if isinstance(child, dict) else child:
            if isinstance(item, KerasSaveable | list | tuple | dict):
                stem = snake_case(type(item).__name__) if isinstance(item, KerasSaveable) else "container"
                yield from _walk_child(item, (*path, f"{stem}_{counts[stem]}" if counts[stem] else stem), seen)
                counts[stem] += 1


def _match(ours: Mapping[str, Any], theirs: Mapping[str, Any], model: Any) -> dict[str, str]:
    """Their name for each of our weights.

    Layers go by the names that the user gave them, and otherwise by position: Keras' own names depend on what else the
    process has built. Where the names do not agree and the structures do, position decides, as it does in Keras.
    """
    if "names" not in theirs:  # a file of Keras 2
        return {name: name for name in ours["datasets"]}
    defaults = {snake_case(type(layer).__name__) for _, layer in _walk(model, (), set())}
    key = functools.partial(_key, defaults=defaults)
    by_key = {key(path, theirs["names"]): name for name, path in theirs["datasets"].items()}
    pairs = {name: by_key.get(key(path, ours["names"]), "") for name, path in ours["datasets"].items()}
    by_path = {path: name for name, path in theirs["datasets"].items()}
    is_settled = all(pairs.values()) and len(set(pairs.values())) == len(pairs) and len(by_key) == len(by_path)
    if not is_settled and by_path.keys() == set(ours["datasets"].values()):
        return {name: by_path[path] for name, path in ours["datasets"].items()}
    return pairs


def _key(path: str, names: Mapping[str, str], defaults: set[str]) -> tuple[str, ...]:
    """A variable's path, with the user's names in place of positions."""
    steps = path.split("/")
    for index, step in reversed(list(enumerate(steps[:-2]))):
        name = names.get("/".join((*steps[: index + 1], "vars")), "")
        if name and not class_called(name) and unnumbered(name) not in (*defaults, unnumbered(step)):
            steps[index] = f"={name}"
    return tuple(steps)
