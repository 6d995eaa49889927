"""Matches the weights of a live Keras model with those of a checkpoint.

Layers go by the names that the user gave them, and otherwise by position: Keras' own names depend on what else the
process has built. Where no name is found in another place and the structures agree, position decides, as in Keras.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from ckptfs.adapters.keras.builtin_layers import class_of_default_name, snake_case, unnumbered
from ckptfs.api.steps.object_graph import GraphNode
from ckptfs.errors import UsageError

Saved = TypeVar("Saved", bound=Hashable)  # a weight of a checkpoint


class Naming:
    """Tells the user's names from those that Keras makes of the classes of `objects`."""

    def __init__(self, objects: Iterable[object]) -> None:
        self._defaults = {snake_case(kind.__name__) for kind in set(map(type, objects))}

    def is_given(self, name: str) -> bool:
        return bool(name) and not class_of_default_name(name) and unnumbered(name) not in self._defaults

    def given(self, path: str) -> tuple[str, ...]:
        """The parts of a variable's path that the user chose, and then the variable's own name."""
        *layers, variable = path.split("/")
        return (*filter(self.is_given, layers), variable)


def in_file(ours: Mapping[str, Any], theirs: Mapping[str, Any], naming: Naming) -> dict[str, str]:
    """Maps each of our weights to its name in a Keras file, if it has one. Both arguments are `Layout.detail`s."""
    if "names" not in theirs:  # a file of Keras 2
        return {name: name for name in ours["datasets"]}

    theirs = _submodel_with_our_name(ours, theirs, naming)

    def key(path: str, names: Mapping[str, str]) -> tuple[str, ...]:
        steps = path.split("/")
        for index, step in reversed(list(enumerate(steps[:-2]))):
            name = names.get("/".join((*steps[: index + 1], "vars")), "")
            if naming.is_given(name) and unnumbered(name) != unnumbered(step):
                steps[index] = f"={name}"
        return tuple(steps)

    by_key = {key(path, theirs["names"]): name for name, path in theirs["datasets"].items()}
    by_path = {path: name for name, path in theirs["datasets"].items()}
    own = ours["datasets"]
    by_name = {name: by_key[it] for name, path in own.items() if (it := key(path, ours["names"])) in by_key}
    is_alike = by_path.keys() == set(own.values())
    pairs = _match(
        {name: name for name in own},
        {name: name for name in theirs["datasets"]},
        {} if is_alike and len(by_key) < len(by_path) else by_name,  # names that repeat tell nothing
        {name: by_path[path] for name, path in own.items()} if is_alike else None,
    )
    return {name: pairs.get(name, "") for name in own}


def in_graph(
    weights: Mapping[str, str], placed: Mapping[str, GraphNode], saved: Sequence[GraphNode], naming: Naming
) -> dict[str, GraphNode]:
    """Maps `weights`, given with their paths, to nodes of a TensorFlow checkpoint. `placed` maps them by position."""
    by_ending = defaultdict[tuple[str, ...], list[GraphNode]](list)
    for node in saved:
        names = naming.given(node.name)
        for start in range(len(names)):
            by_ending[names[start:]].append(node)
    found = {}
    for member, path in weights.items():
        names = naming.given(path)
        if member in placed and naming.given(placed[member].name)[-len(names) :] == names:
            found[member] = placed[member]
        elif len(names) > 1 and len(by_ending[names]) == 1:
            found[member] = by_ending[names][0]
    alike = sum(len(by_ending[ending]) for ending in {naming.given(path)[-1:] for path in weights.values()})
    return _match(
        {member: _tail(path) for member, path in weights.items()},
        {node: _tail(node.name) for node in saved},
        found,
        placed if alike == len(weights) and weights.keys() == placed.keys() else None,
        shown=weights,
    )


def is_moved_in_list(ours: Sequence[str], theirs: Sequence[str], others: Iterable[str], naming: Naming) -> bool:
    """Whether a saved list of weights' paths has, where ours has one weight, a named one of ours or of `others`."""
    known = set(map(naming.given, (*ours, *others)))
    pairs = zip(map(naming.given, ours), map(naming.given, theirs), strict=False)
    return any(own != saved and len(saved) > 1 and saved in known for own, saved in pairs)


def _match(
    ours: Mapping[str, Hashable],
    theirs: Mapping[Saved, Hashable],
    by_name: Mapping[str, Saved],
    by_position: Mapping[str, Saved] | None,
    shown: Mapping[str, str] | None = None,
) -> dict[str, Saved]:
    """Decides between names and positions, for every kind of checkpoint.

    `ours` and `theirs` have each weight's full name, Keras' default names included. `by_position` is None where the
    structures differ. `shown` has what an error calls our weights.
    """
    if by_position is None:
        if set(ours.values()) <= set(theirs.values()):
            _refuse_shifted(
                [(shown or {}).get(it, it) for it, saved in by_name.items() if theirs.get(saved) != ours[it]]
            )
    elif all(saved == by_position[weight] for weight, saved in by_name.items()):
        return dict(by_position)
    uses = Counter(by_name.values())
    return {weight: saved for weight, saved in by_name.items() if uses[saved] == 1}


def _submodel_with_our_name(ours: Mapping[str, Any], theirs: Mapping[str, Any], naming: Naming) -> Mapping[str, Any]:
    """The model within theirs that has our model's name, as a fine-tuned one's base does, or else all of theirs."""
    own, names = ours["names"].get("vars", ""), theirs["names"]
    others = {path.removesuffix("vars"): name for path, name in names.items() if path not in ours["names"]}
    if not naming.is_given(own):
        _refuse_shifted([name for name in others.values() if own and unnumbered(name) == unnumbered(own)])
    prefixes = [prefix for prefix, name in others.items() if name == own != names.get("vars")]
    if len(prefixes) != 1:
        return theirs
    (prefix,) = prefixes
    datasets = theirs["datasets"].items()
    return {
        "names": {path.removeprefix(prefix): name for path, name in names.items() if path.startswith(prefix)},
        "datasets": {name: path.removeprefix(prefix) for name, path in datasets if path.startswith(prefix)},
    }


def _tail(path: str) -> tuple[str, ...]:
    return tuple(path.split("/")[-2:])


def _refuse_shifted(names: Sequence[str]) -> None:
    if names:
        raise UsageError(
            f"the checkpoint has {names[0]!r} at another position, and Keras' default names cannot be relied on: "
            "load the whole model, or give the layers and models names of your own"
        )
