"""Pairs layers by the layers that feed them, which tells apart the many norms of one size in a residual network.

Only a Keras model with its configuration records its graph. Of the other files, the names and the order suggest one.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from ckptfs.adapters.translation.layers import CommonLayer

Feeders = Mapping[CommonLayer, CommonLayer]  # for a layer, the one before it that has weights
Pairs = list[tuple[CommonLayer, CommonLayer]]


class Neighbours:
    """What feeds each layer of the source and of the template. `known` has the pairs that are taken so far."""

    def __init__(self, sources: Sequence[CommonLayer], targets: Sequence[CommonLayer]) -> None:
        self.known: dict[CommonLayer, CommonLayer] = {}
        self._recorded = _recorded(sources), _recorded(targets)
        self._norms = [
            [graph] if graph else _norm_feeders(layers)
            for graph, layers in zip(self._recorded, (sources, targets), strict=True)
        ]
        self._chains = [
            _past_norms(graph) if graph else _by_number(layers)
            for graph, layers in zip(self._recorded, (sources, targets), strict=True)
        ]

    @property
    def has_graph(self) -> bool:
        return any(self._recorded)

    def of_norms(self, ours: list[CommonLayer], theirs: list[CommonLayer]) -> Pairs:
        """Pair norms of one size by the layers that they follow, if that pairs every one of them.

        One that is left over shows that the names or the order have misled, and then none is paired.
        """
        if len(ours) == len(theirs) and all(map(is_norm, (*ours, *theirs))):
            for feeders in itertools.product(*self._norms):
                if len(pairs := self._paired(ours, theirs, *feeders)) == len(ours):
                    return pairs
        return []

    def likely(self, ours: list[CommonLayer], theirs: list[CommonLayer]) -> Pairs:
        """Pair what can be paired on the guess that `conv2` follows `conv1`."""
        return self._paired(ours, theirs, *self._chains)

    def _paired(self, ours: list[CommonLayer], theirs: list[CommonLayer], before: Feeders, after: Feeders) -> Pairs:
        fed: dict[CommonLayer | None, tuple[list[CommonLayer], list[CommonLayer]]] = defaultdict(lambda: ([], []))
        for layer in filter(before.__contains__, ours):
            fed[self.known.get(before[layer])][0].append(layer)
        for layer in filter(after.__contains__, theirs):
            fed[after[layer]][1].append(layer)
        return [(sources[0], targets[0]) for sources, targets in fed.values() if len(sources) == len(targets) == 1]


def is_norm(layer: CommonLayer) -> bool:
    return any(each.kind.endswith("-norm") or "running_mean" in each.slots for each in layer.interpretations)


def _recorded(layers: Sequence[CommonLayer]) -> Feeders:
    by_name = {layer.name: layer for layer in layers}
    return {layer: by_name[layer.fed_by] for layer in layers if layer.fed_by in by_name}


def _past_norms(graph: Feeders) -> Feeders:
    found = {layer: graph.get(feeder) if is_norm(feeder) else feeder for layer, feeder in graph.items()}
    return {layer: feeder for layer, feeder in found.items() if feeder and not is_norm(layer)}


def _norm_feeders(layers: Sequence[CommonLayer]) -> list[Feeders]:
    """Return the ways in which a file with no graph may tell which layer each norm follows, the likeliest first."""
    if any(layer.label for layer in layers):  # Keras counts the layers of each class as they are made
        norms = [layer for layer in layers if re.fullmatch(r"[a-z]+_normalization(_\d+)?", layer.label)]
        others = [layer for layer in layers if re.fullmatch(r"conv\dd(_\d+)?", layer.label)]
        made = (sorted(kind, key=lambda layer: _place(layer.label)[2] or 0) for kind in (norms, others))
        return [dict(zip(*made, strict=True))] if len(norms) == len(others) else []
    siblings = defaultdict(list)
    for layer in layers:
        if not is_norm(layer):
            siblings[_place(layer.path)[::2]].append(layer)
    by_name = {}
    for layer in filter(is_norm, layers):
        parent, word, number = _place(layer.path)  # `bn2` goes with `conv2`, and `downsample.1` with `downsample.0`
        found = siblings[parent, number if word or number is None else number - 1]
        alike = [each for each in found if each.interpretations[0].kind == "convolution"] or found
        if len(alike) == 1:
            by_name[layer] = alike[0]
    return [by_name, {layer: before for before, layer in itertools.pairwise(layers) if not is_norm(before)}]


def _by_number(layers: Sequence[CommonLayer]) -> Feeders:
    places = {_place(layer.path): layer for layer in layers if not layer.label and not is_norm(layer)}
    return {
        layer: before
        for (parent, word, number), layer in places.items()
        if number and (before := places.get((parent, word, number - 1)))
    }


def _place(path: str) -> tuple[str, str, int | None]:
    """Split `layer1.0.conv2` into its parent, its word and its number."""
    parent, _, name = path.rpartition(".")
    word = name.rstrip("0123456789")
    return parent, word, int(name[len(word) :][:18]) if word != name else None
