"""What kind of layer a matched pair is, where one file alone does not say."""

from ckptfs.adapters.translation.layer_transfer import LayerTransfer
from ckptfs.adapters.translation.layers import CommonLayer, Interpretation, Slot
from ckptfs.adapters.translation.map_file import Rule


def possible_transfers(
    source: CommonLayer, target: CommonLayer, rule: Rule, crosses_keras: bool
) -> dict[str, LayerTransfer]:
    """The ways from `source` to `target` that give different results, by the `as=` that chooses each."""
    wanted = rule.options.get("as")
    misfit = f"{source.describe()} does not fit {target.describe()}"
    if wanted in ("copy", "transpose"):
        literal = LayerTransfer(_literal(source, wanted == "transpose"), _literal(target, False))
        shared = any(slot.pieces > 1 for layer in (source, target) for slot in layer.interpretations[0].slots.values())
        if shared or literal.source.signature != literal.target.signature:
            raise rule.error(f"with as={wanted}, {misfit}")
        return {wanted: literal}
    ways = [
        LayerTransfer(ours, theirs)
        for ours in source.interpretations
        for theirs in target.interpretations
        if ours.signature == theirs.signature
    ]
    if not ways:
        raise rule.error(f"{misfit}: they differ in kind, size or bias; as=copy and as=transpose ignore the kind")
    ways = [way for way in ways if wanted in (None, way.source.kind, way.target.kind)]
    if not ways:
        raise rule.error(f"as={wanted} does not fit {source.describe()} and {target.describe()}")
    if not crosses_keras:  # whatever they are, layers of one architecture that are stored alike need no change
        ways = [way for way in ways if way.source.kind == way.target.kind][:1] or ways
    distinct: dict[str, LayerTransfer] = {}
    for way in ways:
        if all((way.source.slots, way.target.slots) != (it.source.slots, it.target.slots) for it in distinct.values()):
            distinct[(way.target if len(target.interpretations) > len(source.interpretations) else way.source).kind] = (
                way
            )
    shape = source.arrays[0].shape
    if crosses_keras and "tensor" in distinct and len(shape) == 2 and shape[0] == shape[1] > 1:
        return {"copy": distinct["tensor"], "transpose": distinct["tensor"]}
    return distinct


def _literal(layer: CommonLayer, transpose: bool) -> Interpretation:
    """The layer's arrays by position, without their axes of length one."""
    slots = {}
    for index, array in enumerate(layer.arrays):
        shape = tuple(size for size in array.shape if size != 1)
        axes = tuple(range(len(shape)))
        slots[str(index)] = Slot(array, shape, axes[::-1] if transpose else axes)
    return Interpretation("tensor", slots)
