"""Pairs the layers of two checkpoints, as far as their shapes, names, numbering and neighbours leave no choice."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from ckptfs.adapters.translation.layers import PROJECTIONS, CommonLayer, Signature
from ckptfs.adapters.translation.neighbours import Neighbours, is_norm

_PROJECTION = re.compile(
    r"(?:w_?|to_|proj_|linear_|dense_|fc_?|attn_)?(q|query|k|key|v|value|o|out|output|attention_output|(?:c_)?proj)"
    r"(?:_proj|_dense|_linear|_lin|_layer|_fc)?"
)
_MADE_UP = re.compile(
    r"(dense|(depthwise_|separable_)?conv\dd(_transpose)?|(batch|layer|group)_normalization|embedding|lstm|gru"
    r"|simple_rnn|bidirectional|multi_head_attention)(_\d+)?"
)


@dataclass(frozen=True)
class Match:
    source: CommonLayer
    target: CommonLayer
    basis: str  # what settles it; empty for a mere proposal


def match(sources: Sequence[CommonLayer], targets: Sequence[CommonLayer], neighbours: Neighbours) -> list[Match]:
    """Each layer is in at most one match. Those in none have no counterpart."""
    keys = _keys([sources, targets])
    buckets: dict[Signature, tuple[list[CommonLayer], list[CommonLayer]]] = defaultdict(lambda: ([], []))
    for side, layers in enumerate((sources, targets)):
        for layer in layers:
            for interpretation in {
                interpretation.signature: interpretation for interpretation in layer.interpretations
            }.values():
                buckets[interpretation.signature][side].append(layer)
    matches: list[Match] = []
    taken: set[CommonLayer] = set()

    def remaining(signature: Signature) -> tuple[list[CommonLayer], list[CommonLayer]]:
        ours, theirs = ([layer for layer in side if layer not in taken] for side in buckets[signature])
        return ours, theirs

    def take(found: Iterable[Match]) -> None:
        for pair in found:
            matches.append(pair)
            taken.update((pair.source, pair.target))
            neighbours.known[pair.source] = pair.target

    before = -1
    while before < len(taken):
        before = len(taken)
        live = {signature for signature in buckets if all(remaining(signature))}
        for signature in [signature for signature in buckets if signature in live]:
            ours, theirs = remaining(signature)
            choices = [{layer.signatures & live for layer in side} for side in (ours, theirs)]
            # A layer that could also be of another shape belongs here only if the other side leaves no doubt.
            closed = {frozenset([signature])} in choices or len(choices[0] | choices[1]) == 1
            take(_settle(ours, theirs, keys, "shape", closed))
        for signature in buckets if before == len(taken) and neighbours.has_graph else ():
            take(Match(*pair, "graph") for pair in neighbours.of_norms(*remaining(signature)))
    # The norms come last, so that they can follow the guesses at the layers before them.
    for signature in sorted(buckets, key=lambda signature: all(map(is_norm, buckets[signature][0]))):
        take(Match(*pair, "") for pair in neighbours.of_norms(*remaining(signature)))
        while likely := neighbours.likely(*remaining(signature)):
            take(Match(*pair, "") for pair in likely)
        ours, theirs = (sorted(side, key=lambda layer: str(keys[0](layer))) for side in remaining(signature))
        take(_guesses(ours, theirs))
    return matches


_Key = Callable[[CommonLayer], Hashable]


def _keys(sides: Iterable[Sequence[CommonLayer]]) -> list[_Key]:
    """Ways in which the names of two layers may agree, the strongest first. A false key agrees with nothing."""
    parts = {layer: part for layers in sides for layer, part in _attention_parts(layers)}
    return [
        parts.get,
        lambda layer: _words(_given_name(layer)),
        lambda layer: _words(layer.path),
        lambda layer: "".join(_words(_given_name(layer))),
        _last_word,
    ]


def _settle(
    ours: list[CommonLayer], theirs: list[CommonLayer], keys: list[_Key], basis: str, closed: bool
) -> list[Match]:
    """Matches among layers of one shape. Unless they are `closed`, some may have their counterpart elsewhere."""
    closed = closed and len(ours) == len(theirs)
    if closed and len(ours) == 1:
        return [Match(ours[0], theirs[0], basis)]
    for spelling in (_given_name, lambda layer: layer.path, _spelled_name, _spelled_full_name):
        named = {spelling(layer): layer for layer in theirs}
        if len(named) == len(ours) == len(theirs) and named.keys() == set(map(spelling, ours)):
            return [Match(layer, named[spelling(layer)], "name") for layer in ours]
    for index, key in enumerate(keys):
        our_groups, their_groups = _grouped(ours, key), _grouped(theirs, key)
        agreed = [name for name, group in our_groups.items() if name and len(group) == len(their_groups[name])]
        found = [
            pair
            for name in agreed
            for pair in _settle(our_groups[name], their_groups[name], keys[index + 1 :], "name", True)
        ]
        if found:
            done = {layer for pair in found for layer in (pair.source, pair.target)}
            ours, theirs = ([layer for layer in side if layer not in done] for side in (ours, theirs))
            return found + _settle(ours, theirs, keys[index + 1 :], "shape", closed)
    if closed and (first := _in_order(ours)) and (second := _in_order(theirs)):
        return [Match(source, target, "order") for source, target in zip(first, second, strict=True)]
    return []


def _guesses(ours: list[CommonLayer], theirs: list[CommonLayer]) -> Iterator[Match]:
    """First the layers with a word that as many on each side have, the rarest first. Then the rest, in order."""
    having: dict[str, tuple[list[CommonLayer], list[CommonLayer]]] = defaultdict(lambda: ([], []))
    for side, layers in enumerate((ours, theirs)):
        for layer in layers:
            for word in dict.fromkeys(re.findall(r"[a-z]+", _given_name(layer).lower())):
                having[word][side].append(layer)
    alike = [sides for word, sides in having.items() if len(sides[0]) == len(sides[1]) and not _MADE_UP.fullmatch(word)]
    taken: set[CommonLayer] = set()
    for sides in (*sorted(alike, key=lambda sides: len(sides[0])), (ours, theirs)):
        for source, target in zip(*([layer for layer in side if layer not in taken] for side in sides), strict=False):
            taken.update((source, target))
            yield Match(source, target, "")


def _in_order(layers: list[CommonLayer]) -> list[CommonLayer]:
    """`layers` in the order of their numbers; none where their paths differ by more, or the file says otherwise."""
    if len({(layer.branch, _words(layer.path)) for layer in layers}) != 1:
        return []
    ordered = sorted(layers, key=lambda layer: _numbers(layer.path))
    # Some formats sort by name. In the others, the order of definition must not contradict the numbers.
    if not layers[0].label and layers not in (ordered, sorted(layers, key=lambda layer: layer.path)):
        return []
    # Keras lists parallel branches by depth, but numbers the labels that it makes up in the order of creation.
    labels = [layer.label for layer in ordered]
    if (
        len(set(map(_words, labels))) == 1
        and len(set(labels)) == len(labels)
        and labels != sorted(labels, key=_numbers)
    ):
        return []
    return ordered


def _numbers(path: str) -> list[list[int]]:
    return [[int(number) for number in re.findall(r"\d{1,18}", part)] for part in re.split(r"[./]", path)]


def _words(path: str) -> tuple[str, ...]:
    return tuple(word for part in re.split(r"[./]", path) if (word := re.sub(r"[\d_]", "", part).lower()))


def _given_name(layer: CommonLayer) -> str:
    """The name that a person chose: Keras makes up "dense_3" for a layer that has none."""
    return layer.label if layer.label and not _MADE_UP.fullmatch(layer.label.partition(".")[0]) else layer.path


def _tokens(name: str) -> str:
    """One spelling for `layer2.0.bn1` and `layer2_0_bn1`."""
    return " ".join(re.findall(r"[^\W\d_]+|\d+", name.lower()))


def _spelled_name(layer: CommonLayer) -> str:
    return _tokens(_given_name(layer))


def _spelled_full_name(layer: CommonLayer) -> str:
    """With the names of the Keras models that it is nested in."""
    return _tokens(layer.path if _MADE_UP.fullmatch(layer.label) else layer.name)


def _last_word(layer: CommonLayer) -> tuple[str, ...]:
    last = re.split(r"[./]", _given_name(layer))[-1]
    return () if _MADE_UP.fullmatch(last) else _words(last)


def _grouped(layers: Iterable[CommonLayer], key: _Key) -> dict[Hashable, list[CommonLayer]]:
    groups: dict[Hashable, list[CommonLayer]] = defaultdict(list)
    for layer in layers:
        groups[key(layer)].append(layer)
    return groups


def _attention_parts(layers: Sequence[CommonLayer]) -> Iterator[tuple[CommonLayer, str]]:
    """The part that each layer plays in an attention block: known by name, where it has the right siblings."""
    blocks: dict[str, dict[str, list[CommonLayer]]] = defaultdict(lambda: defaultdict(list))
    for layer in layers:
        if found := _PROJECTION.fullmatch(re.split(r"[./]", _given_name(layer))[-1].lower()):
            part = next((part for part in PROJECTIONS if found[1] in (part, part[0])), "output")
            blocks[re.sub(r"[^./]*$", "", layer.path)][part].append(layer)
    for block in blocks.values():
        if all(len(block[part]) == 1 for part in PROJECTIONS):
            yield from ((group[0], part) for part, group in block.items() if len(group) == 1)
