"""Fills a template from another framework's weights, or says what the two files leave open."""

import difflib
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ckptfs.adapters.layout import Array
from ckptfs.adapters.translation import flattening
from ckptfs.adapters.translation.keras_layers import is_keras, keras_classes, keras_layers
from ckptfs.adapters.translation.layer_kinds import possible_transfers
from ckptfs.adapters.translation.layer_transfer import LayerTransfer, filled
from ckptfs.adapters.translation.layers import (
    PROJECTIONS,
    CommonLayer,
    Interpretation,
    dotted,
    projections,
    standalone_layer,
)
from ckptfs.adapters.translation.map_file import Rule, quoted, table
from ckptfs.adapters.translation.matching import match
from ckptfs.adapters.translation.neighbours import Neighbours
from ckptfs.adapters.translation.torch_mxnet_layers import named_layers
from ckptfs.errors import FormatError, UsageError

_HEADING = "# SOURCE -> TEMPLATE. Check the lines that ask something, replace each ?, and pass this file with --map.\n"
_COLOURS = 3


@dataclass(frozen=True)
class Weights:
    """A model's tensors in the order of their file, with that file's `Layout.detail` if it is one of Keras."""

    arrays: Sequence[Array]
    detail: Any = None


@dataclass(frozen=True)
class Translation:
    arrays: list[Array]  # the template's names, shapes and dtypes; each is computed when it is opened
    mapping: str


class Unsettled(UsageError):
    """The files leave a match or a layout open. `proposal` is a mapping file to start from."""

    def __init__(self, message: str, proposal: str) -> None:
        super().__init__(message)
        self.proposal = proposal


@dataclass(frozen=True)
class _MappingRow:
    """One line of the mapping."""

    rule: Rule
    source: CommonLayer | None
    target: CommonLayer | None
    transfer: LayerTransfer | None = None
    notes: tuple[str, ...] = ()
    questions: tuple[str, ...] = ()


def translate(source: Weights, template: Weights, rules: Sequence[Rule] = ()) -> Translation:
    """Raises Unsettled where `rules` must say more, and UsageError where they are wrong."""
    sources = _layers(source, "source", {rule.source for rule in rules})
    targets = _layers(template, "template", {rule.target for rule in rules})
    crosses_keras = is_keras(source.detail) != is_keras(template.detail)
    rows = [_choose_kind(row, crosses_keras) for row in _pair(sources, targets, rules)]
    if crosses_keras:
        to_keras = is_keras(template.detail)
        rows = _flatten(rows, keras_classes((template if to_keras else source).detail), to_keras)
    elif wrong := next((rule for rule in rules if rule.options.keys() - {"as"}), None):
        raise wrong.error("flatten= and unflatten= apply only between Keras and another framework")
    if open_rows := [row for row in rows if row.questions]:
        names = [quoted(row.rule.source or row.rule.target or "") for row in open_rows]
        listed = ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
        raise Unsettled(f"the files do not settle how to translate {listed}", _HEADING + table(map(_line, rows)))
    transfers = [row.transfer for row in rows if row.transfer]
    return Translation(filled(template.arrays, transfers), table(map(_line, rows)))


def _layers(weights: Weights, side: str, mentioned: set[str | None]) -> dict[str, CommonLayer]:
    """The layers by name, taken apart where a rule names a part of one."""
    if is_keras(weights.detail):
        whole = keras_layers(weights.arrays, weights.detail)
    elif any(array.name.endswith((".kernel", "/kernel", "/kernel:0")) for array in weights.arrays):
        raise FormatError(f"the {side} has Keras or TensorFlow weights; translation needs a file that Keras saved")
    else:
        whole = named_layers(weights.arrays)
    mentioned = mentioned - {layer.name for layer in whole}
    broken = {each.name for layer in whole if any(a.name in mentioned for a in layer.arrays) for each in layer.arrays}
    layers: dict[str, CommonLayer] = {}
    for layer in whole:
        parts, first = [layer], layer.interpretations[0]
        if any(array.name in broken for array in layer.arrays):
            parts = [standalone_layer(array) for array in layer.arrays if array.name not in layers]
        elif any(dotted(layer.name, part) in mentioned for part in PROJECTIONS) and first.kind in ("dense", "matrix"):
            stacked = all(slot.pieces == 1 and slot.shape[0] % 3 == 0 for slot in first.slots.values())
            parts = projections(layer.name, first.slots) if stacked else parts
        for part in parts:
            name = part.name
            while name in layers:
                name += "+"
            layers[name] = replace(part, name=name)
    return layers


def _pair(sources: dict[str, CommonLayer], targets: dict[str, CommonLayer], rules: Sequence[Rule]) -> list[_MappingRow]:
    """A row for each of the template's layers in their order, then one for each source layer that goes nowhere."""
    rows: dict[CommonLayer, _MappingRow] = {}
    used: dict[CommonLayer | None, Rule] = {}
    for rule in rules:
        source, target = _find(rule, rule.source, sources, "source"), _find(rule, rule.target, targets, "template")
        subject = target or source
        assert subject
        if subject in rows:
            raise rule.error(f"{quoted(subject.name)} is already on line {rows[subject].rule.line}")
        earlier = used.setdefault(source, rule)
        if source and (earlier.target is None) != (target is None):
            raise rule.error(f"{quoted(source.name)} is both dropped and used: see line {earlier.line}")
        rows[subject] = _MappingRow(rule, source, target, notes=("as the mapping says",))
    left = [layer for layer in sources.values() if layer not in used]
    neighbours = Neighbours(list(sources.values()), list(targets.values()))
    neighbours.known.update((row.source, row.target) for row in rows.values() if row.source and row.target)
    for found in match(left, [layer for layer in targets.values() if layer not in rows], neighbours):
        row = _MappingRow(Rule(found.source.name, found.target.name), found.source, found.target)
        question = "other layers have this shape too: is this the right one?"
        rows[found.target] = (
            replace(row, notes=(f"by {found.basis}",)) if found.basis else replace(row, questions=(question,))
        )
        used[found.source] = row.rule
    for layer in targets.values():
        question = "nothing in the source fits: name what does, or keep the template's values?"
        rows.setdefault(layer, _MappingRow(Rule(None, layer.name), None, layer, questions=(question,)))
    for layer in sources.values():
        if layer not in used:
            question = "nothing in the template fits: name what does, or leave it out?"
            rows[layer] = _MappingRow(Rule(layer.name, None), layer, None, questions=(question,))
    return [rows[layer] for layer in (*targets.values(), *sources.values()) if layer in rows]


def _find(rule: Rule, name: str | None, layers: dict[str, CommonLayer], side: str) -> CommonLayer | None:
    if name is not None and name not in layers:
        close = "".join(f"; is it {quoted(each)}?" for each in difflib.get_close_matches(name, layers, 1))
        raise rule.error(f"the {side} has no layer {quoted(name)}{close}")
    return None if name is None else layers[name]


def _choose_kind(row: _MappingRow, crosses_keras: bool) -> _MappingRow:
    """Decides what kind of layer a pair is."""
    if not (row.source and row.target):
        return row
    ways = possible_transfers(row.source, row.target, row.rule, crosses_keras)
    unsupported = crosses_keras and (row.source.unsupported or row.target.unsupported)
    if len(ways) > 1:
        question = " or ".join(f"as={kind}" for kind in ways) + "?"
        row = replace(row, rule=_with(row.rule, "as", "?"), questions=(*row.questions, question))
    transfer = next(iter(ways.values()))
    casts = transfer.casts()
    problem = unsupported or (not row.questions and transfer.loss())
    for ours, theirs in casts:
        if "float" not in ours or "float" not in theirs:
            problem = f"is {ours} in the source and {theirs} in the template; only floats are converted"
    if problem:
        raise FormatError(f"cannot translate {row.rule}: the layer {problem}")
    return replace(row, transfer=transfer, notes=(*row.notes, *(f"{ours} to {theirs}" for ours, theirs in casts)))


def _flatten(rows: list[_MappingRow], classes: list[str], to_keras: bool) -> list[_MappingRow]:
    """Reorders the features of the layers that meet a flattened feature map, or asks whether they do."""
    interpretations: dict[CommonLayer, Interpretation] = {}
    for row in rows:
        if layer := row.target if to_keras else row.source:
            chosen = row.transfer and (row.transfer.target if to_keras else row.transfer.source)
            interpretations[layer] = chosen if chosen and chosen in layer.interpretations else layer.interpretations[0]
    findings: dict[tuple[CommonLayer | None, str], flattening.FlattenSite]
    findings = {(found.layer, found.option): found for found in flattening.find(interpretations, classes)}
    kinds = {interpretation.kind for interpretation in interpretations.values()}
    has_convolution = not kinds.isdisjoint(flattening.CONVOLUTIONS)
    # With no convolution, nothing tells an image from a sequence, so the user's word is all that there can be.
    may_take_an_image = "flatten" in classes and not has_convolution and "embedding" not in kinds
    done = []
    for row in rows:
        if has_convolution and row.transfer and row.transfer.target.kind == "layer-norm":
            shape = next(iter(row.transfer.target.slots.values())).shape
            if len(shape) > 1 == len(set(shape)):
                raise FormatError(f"cannot translate {row.rule}: the norm's shape does not tell where its channels are")
        for option in ("flatten", "unflatten") if row.transfer else ():
            found = findings.get((row.target if to_keras else row.source, option))
            if found and option not in row.rule.options:
                if not found.certain:
                    row = _ask(row, found)
                    continue
                row = replace(row, rule=_with(row.rule, option, str(found.channels[0])))
            if row.rule.options.get(option, "none") != "none":
                row = _reorder(row, option, to_keras)
        if may_take_an_image and row.transfer and row.transfer.target.kind == "dense":
            may_take_an_image = False
            layer = row.target if to_keras else row.source
            if (
                layer
                and "flatten" not in row.rule.options
                and not interpretations[layer].slots["weight"].shape[1] % _COLOURS
            ):
                row = _ask(row, flattening.FlattenSite(layer, "flatten", (_COLOURS,)))
        done.append(row)
    return done


def _ask(row: _MappingRow, found: flattening.FlattenSite) -> _MappingRow:
    question = "takes a flattened feature map" if found.option == "flatten" else "is reshaped into a feature map"
    channels = " or ".join(map(str, found.channels)) or "CHANNELS"
    question = f"{found.option}={channels} if it {question} of so many channels, or else {found.option}=none?"
    return replace(row, rule=_with(row.rule, found.option, "?"), questions=(*row.questions, question))


def _reorder(row: _MappingRow, option: str, to_keras: bool) -> _MappingRow:
    assert row.transfer
    channels, interpretation = int(row.rule.options[option]), row.transfer.target if to_keras else row.transfer.source
    axes = flattening.axes(interpretation, option)
    if not axes:
        raise row.rule.error(f"{option}= does not apply to this kind of layer ({interpretation.kind})")
    reorders = dict(row.transfer.reorders)
    for role, axis in axes.items():
        if (width := interpretation.slots[role].shape[axis]) % channels:
            raise row.rule.error(f"the layer's {width} features do not divide into {channels} channels")
        reorder = functools.partial(flattening.reorder, axis=axis, channels=channels, to_last=to_keras)
        reorders[role] = (*reorders.get(role, ()), reorder)
    return replace(row, transfer=replace(row.transfer, reorders=reorders))


def _with(rule: Rule, option: str, value: str) -> Rule:
    return replace(rule, options={**rule.options, option: value})


def _line(row: _MappingRow) -> tuple[str, str]:
    layer = row.source or row.target
    assert layer
    # Losing a layer takes an edit, so that passing the proposal back unread cannot do it.
    text = f"# {row.rule}" if row.questions and not row.transfer else str(row.rule)
    # Keras names a layer by its class and a count, which says less than the attribute that holds it.
    paths = [each.path for each in (row.source, row.target) if each and each.label and row.questions]
    return text, ", ".join(
        (layer.describe(), *(f"Keras' {quoted(path)}" for path in paths), *row.notes, *row.questions)
    )
