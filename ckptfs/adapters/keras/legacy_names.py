"""Names the variables of a Keras 2 `.h5` file, whose groups list their layers and weights in attributes."""

import itertools
import re
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from ckptfs.adapters.containers.hdf5.contents import Hdf5Contents
from ckptfs.adapters.containers.hdf5.objects import Attributes
from ckptfs.adapters.keras.builtin_layers import COMPOSITES, class_of_default_name, unnumbered, variable_names
from ckptfs.adapters.keras.layer_graph import with_graph
from ckptfs.adapters.keras.layer_specs import KerasLayer, LayerSpec, Variable, assemble, load_spec
from ckptfs.adapters.layout import MAX_NESTING, MODEL, OPTIMIZER, Layout, Tensor

_OPTIMIZER_GROUP = "optimizer_weights"
_OWN_WEIGHTS = "top_level_model_weights"
_CELL = re.compile(r"(lstm|gru|simple_rnn|conv_lstm)_cell(_[0-9]+)?")

_Weight = tuple[list[str], Tensor]  # the steps of its name, and its data


def describe(contents: Hdf5Contents) -> Layout | None:
    """The layout of a Keras 2 file, or None for a file of another kind."""
    groups = contents.groups
    prefix = "model_weights/" if _listed(groups.get("model_weights", {}), "layer_names") else ""
    layer_names = _listed(groups.get(prefix[:-1], {}), "layer_names")
    if not layer_names:
        return None
    unclaimed = {tensor.name: tensor for tensor in contents.tensors}

    def claim(group: str) -> list[_Weight]:
        names = _listed(groups.get(group, {}), "weight_names")
        found = ((name, unclaimed.pop(f"{group}/{name}", None)) for name in names)
        return [(name.removesuffix(":0").split("/"), tensor) for name, tensor in found if tensor]

    model = load_spec("".join(groups[""].get("model_config", ())))
    specs = {spec.name: spec for spec in model.layers()}
    layers: list[KerasLayer] = []
    for name in dict.fromkeys(layer_names):
        layers += _layers(name, specs.get(name), _within(name, claim(prefix + name)))
    if own := _variables(MODEL, (), claim(prefix + _OWN_WEIGHTS)):
        layers.append(KerasLayer("", LayerSpec(), own))
    others = _variables(OPTIMIZER, (), claim(_OPTIMIZER_GROUP))
    others += [Variable("other", path, tensor) for path, tensor in unclaimed.items()]
    layout = assemble(layers, others, ordered=True)
    return replace(layout, detail=with_graph(layout.detail, model))


def _listed(attributes: Attributes, key: str) -> list[str]:
    """A list of names. A long one is split over `key0`, `key1` and so on."""
    pieces = itertools.takewhile(attributes.__contains__, (f"{key}{number}" for number in itertools.count()))
    return attributes.get(key) or [name for piece in pieces for name in attributes[piece]]


def _variables(group: str, label: tuple[str, ...], weights: list[_Weight]) -> list[Variable]:
    return [Variable(group, ".".join((*label, *steps)), tensor) for steps, tensor in weights]


def _within(layer: str, weights: list[_Weight]) -> list[_Weight]:
    """Drops from each path the scopes down to the layer's own, and a recurrent layer's cell."""
    own = layer.split("/")[-1]
    if all(own in steps[:-1] for steps, _ in weights):
        weights = [(steps[steps.index(own) + 1 :], tensor) for steps, tensor in weights]
    elif len({steps[0] for steps, _ in weights}) == 1 and unnumbered(weights[0][0][0]) == own:
        # TensorFlow numbers a scope whose name is taken.
        weights = [(steps[1:] or steps, tensor) for steps, tensor in weights]
    return [([*itertools.filterfalse(_CELL.fullmatch, steps[:-1]), steps[-1]], tensor) for steps, tensor in weights]


def _layers(label: str, spec: LayerSpec | None, weights: list[_Weight]) -> Iterator[KerasLayer]:
    """The layer, or the layers within it where it is a model or a block of the user's."""
    if spec and spec.kind == "TimeDistributed":
        spec = spec.inner("layer")
    inner = {layer.name: layer for layer in spec.layers()} if spec else {}
    spec = spec or _by_default_name(label.rpartition(".")[2], weights)
    scopes: dict[str, list[_Weight]] = {name: [] for name in inner}
    for steps, tensor in weights:
        scope = steps[0] if len(steps) > 1 else ""
        scopes.setdefault(scope, []).append((steps[1:] or steps, tensor))
    if spec.kind in COMPOSITES or not any(scopes) or label.count(".") > MAX_NESTING or _is_composite(scopes):
        yield KerasLayer(label, spec, _variables(MODEL, (label,), weights))
        return
    for scope, within in scopes.items():
        if scope:
            yield from _layers(f"{label}.{scope}", inner.get(scope) or (spec if spec.name == scope else None), within)
        else:
            yield KerasLayer(label, spec, _variables(MODEL, (label,), within))


def _by_default_name(name: str, weights: list[_Weight]) -> LayerSpec:
    """The class that a name such as `dense_2` stands for, unless the weights show that a user chose the name."""
    spec = LayerSpec(class_of_default_name(name))
    expected = variable_names(spec, [tensor for _, tensor in weights])
    fits = all(steps[-1].endswith(own) for (steps, _), own in zip(weights, expected, strict=True))
    return spec if fits and (spec.kind != "Embedding" or any(expected)) else LayerSpec()


def _is_composite(scopes: Iterable[str]) -> bool:
    """Whether these are the parts of an attention or a bidirectional layer."""
    names = [name.partition("_")[0] for name in scopes]
    return names in (["query", "key", "value", "attention"], ["forward", "backward"])
