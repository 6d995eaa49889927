"""Keras 3 models. Weights are named and matched as in Keras' own files."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras.src.saving.keras_saveable import KerasSaveable
from keras.src.saving.saving_lib import _walk_saveable

from ckptfs.adapters.keras import weight_names
from ckptfs.adapters.keras.builtin_layers import snake_case
from ckptfs.adapters.keras.layer_specs import LayerSpec, load_spec
from ckptfs.adapters.layout import Tensor
from ckptfs.api.keras import weight_matching
from ckptfs.api.state import tensors
from ckptfs.api.state.encoding import ORIGIN
from ckptfs.api.state.frameworks import is_keras_optimizer
from ckptfs.api.state.load_plan import Finish, LoadPlan, missing, origin, require_mapping
from ckptfs.errors import UsageError


@dataclass(frozen=True)
class _LiveModel:
    """A live model, as the Keras adapter would describe its file."""

    owners: dict[str, tuple[Any, dict[str, Any]]]  # by the path of their `vars`: a layer, and its values by key
    values: dict[str, Any]  # by name
    detail: dict[str, Any]


def model_state(model: Any) -> dict[str, Any]:
    described = _describe(model)
    seeds, states = ([keras.ops.convert_to_numpy(it).tolist() for it in own(model)] for own in (_seeds, _states))
    # As text, since a layer's configuration may hold anything that Keras can write as JSON.
    about: dict[str, Any] = {"framework": "keras", "described": json.dumps(described.detail), "seeds": seeds}
    if states:
        about["states"] = states
    if adapted := {name: {it.name: it for it in layer.weights} for name, layer in _with_lora(described).items()}:
        about["lora"] = adapted
    if lookups := _lookups(described):
        about["vocabularies"] = {place: _vocabulary(layer) for place, layer in lookups.items()}
    return {**described.values, ORIGIN: about}


def restore_model(model: Any, saved: Any, path: str, loading: LoadPlan) -> Finish:
    saved, described = require_mapping(saved, path, "a model"), _describe(model)
    theirs, pairs = origin(saved), {}
    if theirs.get("framework") != "keras":
        template = [tensors.borrow(name, tensors.value_of(value)) for name, value in described.values.items()]
        found: Mapping[str, Any] = loading.translated(saved, template, described.detail)
    else:
        pairs = _match(described.detail, theirs["detail"], model)
        found = {name: saved[other] for name, other in pairs.items() if other in saved}
    if lacking := [f"{path}.{name}" for name in described.values if name not in found]:
        raise missing(lacking)
    arrays = {
        described.detail["datasets"][name]: loading.fetch.array(tensors.check_fit(value, found[name], f"{path}.{name}"))
        for name, value in described.values.items()
    }
    running = [
        *_pair_if_same_shapes(_seeds(model), theirs.get("seeds", ())),
        *_pair_if_same_shapes(_states(model), theirs.get("states", ())),
    ]
    vocabularies = _saved_vocabularies(described, theirs, model)
    unmerged = []
    for name, layer in _with_lora(described).items():
        weights = theirs.get("lora", {}).get(pairs.get(name))
        for each in layer.weights:
            if weights:
                stored = tensors.check_fit(each, weights.get(each.name), f"{path}.{layer.name}.{each.name}")
                unmerged.append((each, loading.fetch.array(stored)))
            elif each.name.startswith("lora_") and each.name.endswith("_a"):
                unmerged.append((each, keras.ops.convert_to_numpy(each).copy()))

    def finish() -> Any:
        for place, (layer, own) in described.owners.items():
            if own:
                layer.load_own_variables({key: arrays.pop(f"{place}/{key}") for key in own})
        for layer, tokens in vocabularies:
            if tokens and tokens != _vocabulary(layer):
                weighted = {"idf_weights": np.asarray(layer.idf_weights)} if layer.output_mode == "tf_idf" else {}
                layer.set_vocabulary(tokens, **weighted)
        for variable, array in unmerged:
            variable.assign(array)
        for variable, value in running:
            variable.assign(keras.ops.convert_to_tensor(value, variable.dtype))
        return model

    return finish


def is_reordered(model: Any, theirs: Mapping[str, Any]) -> bool:
    """Whether a file has some of the model's layers at other positions."""
    ours = _describe(model).detail
    pairs = _match(ours, theirs, model).items() if "names" in theirs else ()
    return any(other and ours["datasets"][name] != theirs["datasets"][other] for name, other in pairs)


def held_optimizers(model: Any) -> dict[str, Any]:
    """Those of the model and of its layers, each by the attributes that lead to it."""
    return {".".join(path): each for path, each in _walk(model, (), set()) if is_keras_optimizer(each)}


def running_state(model: Any) -> list[Any]:
    """The variables that training changes besides the weights."""
    return [*_seeds(model), *_states(model)]


def _lookups(described: _LiveModel) -> dict[str, Any]:
    """The layers that map tokens to numbers, those inside a TextVectorization too, by the path of their `vars`."""
    kinds = keras.layers.StringLookup | keras.layers.IntegerLookup
    return {place: layer for place, (layer, _) in described.owners.items() if isinstance(layer, kinds)}


def _vocabulary(layer: Any) -> list[Any]:
    """With its special tokens. Empty if it has none yet."""
    is_set = layer.lookup_table is not None and int(layer.lookup_table.size())
    return [it.item() if isinstance(it, np.generic) else it for it in layer.get_vocabulary()] if is_set else []


def _saved_vocabularies(described: _LiveModel, theirs: Mapping[str, Any], model: Any) -> list[tuple[Any, list[Any]]]:
    """Each lookup layer with its saved tokens. They are matched as if each were a weight of its layer."""
    saved, lookups = theirs.get("vocabularies"), _lookups(described)
    if not (saved and lookups):
        return []

    def as_weights(detail: Mapping[str, Any], places: Mapping[str, Any]) -> dict[str, Any]:
        datasets = {f"{detail['names'][place]}@{place}": f"{place}/vocabulary" for place in places}
        return {"names": detail["names"], "datasets": datasets}

    ours, other = as_weights(described.detail, lookups), as_weights(theirs["detail"], saved)
    tokens, pairs = dict(zip(other["datasets"], saved.values(), strict=True)), _match(ours, other, model)
    return [
        (layer, tokens.get(pairs[name], [])) for name, layer in zip(ours["datasets"], lookups.values(), strict=True)
    ]


def _with_lora(described: _LiveModel) -> dict[str, Any]:
    """The layers with LoRA, each by the name of its first value.

    Keras saves them merged, and a load sets both factors to zero, where they get no gradient ever again.
    """
    names = {path: name for name, path in described.detail["datasets"].items()}
    return {
        names[f"{place}/{next(iter(own))}"]: layer
        for place, (layer, own) in described.owners.items()
        if own and getattr(layer, "lora_enabled", False)
    }


def _seeds(model: Any) -> list[Any]:
    """The state of dropout and the like, which Keras' own files leave out."""
    weights = set(map(id, model.weights))
    return [variable for variable in model.variables if id(variable) not in weights]


def _states(model: Any) -> list[Any]:
    """What stateful recurrent layers carry from batch to batch."""
    layers = (layer for layer in model._flatten_layers() if isinstance(layer, keras.layers.RNN) and layer.states)
    return [variable for layer in layers for variable in keras.tree.flatten(layer.states)]


def _pair_if_same_shapes(variables: Sequence[Any], values: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Pairs variables with saved values. A model of other layers, or for another batch size, gets none."""
    is_alike = [tuple(each.shape) for each in variables] == [np.shape(each) for each in values]
    return list(zip(variables, values, strict=True)) if is_alike else []


def _describe(model: Any) -> _LiveModel:
    if not model.built:
        raise UsageError(f"the Keras model {model.name!r} is not built: call it on some data first")
    owners: dict[str, tuple[Any, dict[str, Any]]] = {}
    for path, layer in _walk(model, (), set()):
        own: dict[str, Any] = {}
        if hasattr(layer, "save_own_variables") and not is_keras_optimizer(layer):
            layer.save_own_variables(own)
            owners["/".join((*path, "vars"))] = layer, own
    values = {f"{place}/{key}": value for place, (_, own) in owners.items() for key, value in own.items()}
    listed = [
        Tensor("", path, tensors.dtype_of(tensors.value_of(it)), tuple(it.shape), ()) for path, it in values.items()
    ]
    names = {place: str(getattr(layer, "name", "")) for place, (layer, _) in owners.items()}
    layout = weight_names.describe(listed, names, _spec(model))
    named = {tensor.name: path for tensor, path in zip(layout.tensors, layout.detail["paths"], strict=True)}
    return _LiveModel(owners, {name: values[path] for name, path in named.items()}, layout.detail | {"datasets": named})


def _spec(model: Any) -> LayerSpec:
    try:
        return load_spec(json.dumps(keras.saving.serialize_keras_object(model)))
    except (NotImplementedError, TypeError, ValueError):  # a subclassed model need not have a configuration
        return LayerSpec()


def _walk(node: Any, path: tuple[str, ...], seen: set[int]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each object that a weights file has a group for, but for metrics and what optimizers hold."""
    if id(node) in seen or isinstance(node, keras.metrics.Metric):
        return
    seen.add(id(node))
    yield path, node
    for attribute, child in () if is_keras_optimizer(node) else _walk_saveable(node):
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
    return weight_matching.in_file(ours, theirs, weight_matching.Naming(model._flatten_layers()))
