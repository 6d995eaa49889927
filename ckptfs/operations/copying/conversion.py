"""Writes one group of a checkpoint as another file: in another container, or translated to another framework."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ckptfs.adapters import registry
from ckptfs.adapters.arrays import require_distinct_names
from ckptfs.adapters.keras import layer_specs, sharded_weights
from ckptfs.adapters.layout import Array, Renderer, Source
from ckptfs.adapters.mxnet import params_file
from ckptfs.adapters.sources import blocks
from ckptfs.adapters.tensorflow import index_file
from ckptfs.adapters.translation.keras_layers import is_keras
from ckptfs.adapters.translation.keras_template import refill
from ckptfs.adapters.translation.map_file import Rule
from ckptfs.adapters.translation.translate import Weights, translate
from ckptfs.errors import UsageError
from ckptfs.operations.copying.local_checkpoint import LocalGroup, open_group
from ckptfs.system import durable

_SYNONYMS = {".pth": ".pt", ".bin": ".pt", ".hdf5": ".h5"}
_KERAS_SUFFIXES = (".weights.h5", ".keras")


@dataclass(frozen=True)
class Conversion:
    """The outcome of a conversion."""

    source: LocalGroup
    tensors: int
    size: int
    mapping: str  # empty where only the container changed


def convert(
    source: Path,
    dest: Path,
    *,
    group: str | None = None,
    strip_prefix: str = "",
    like: Path | None = None,
    rules: Sequence[Rule] = (),
) -> Conversion:
    """Convert a group of the checkpoint at `source` to the file `dest`, which is replaced atomically."""
    opened = open_group(source, group)
    template = open_group(like) if like else None
    inputs = [opened, template] if template else [opened]
    if dest.is_dir():
        raise UsageError(f"{dest} is a directory; name the file to write, such as {dest / 'model.safetensors'}")
    if dest.exists() and any(dest.samefile(path) for each in inputs for path in each.paths):
        raise UsageError(f"{dest} is a file of the source or the template; write to another name")
    render = _template_renderer(dest, template) if template else _renderer(dest)
    arrays, mapping = _stripped(opened.arrays, strip_prefix), ""
    if template:
        if any(each.group.checkpoint.format == index_file.FORMAT for each in inputs):
            raise UsageError("a TensorFlow checkpoint does not say what its layers are; save the weights with Keras")
        weights = Weights(arrays, _detail(opened))
        if strip_prefix and is_keras(weights.detail):
            raise UsageError("--strip-prefix does not apply to a translation from Keras")
        translation = translate(weights, Weights(template.arrays, _detail(template)), rules)
        arrays, mapping = translation.arrays, translation.mapping
    content = render(arrays)
    _write(dest, content, inputs)
    return Conversion(opened, len(arrays), content.size, mapping)


def _stripped(arrays: list[Array], prefix: str) -> list[Array]:
    if not any(array.name.startswith(prefix) for array in arrays):
        raise UsageError(f"no tensor's name starts with {prefix!r}; the first is {arrays[0].name!r}")
    arrays = [replace(array, name=array.name.removeprefix(prefix)) for array in arrays]
    require_distinct_names(arrays)
    return arrays


def _detail(opened: LocalGroup) -> object:
    """Return a Keras file's description of its layers, or None for other formats."""
    checkpoint = opened.group.checkpoint
    if checkpoint.format != layer_specs.FORMAT:
        return None
    return sharded_weights.detail(checkpoint, lambda name: opened.members[name].layout())


def _renderer(dest: Path) -> Renderer:
    if dest.name.endswith(_KERAS_SUFFIXES):
        raise UsageError(f"Keras loads {dest.name} only with its model's structure in it; give one with --like")
    renderers = registry.renderers()
    suffix = _SYNONYMS.get(dest.suffix, dest.suffix)
    if suffix not in renderers:
        raise UsageError(f"the name {dest} gives no format; end it in {', '.join(sorted({*renderers, *_SYNONYMS}))}")
    return renderers[suffix]


def _template_renderer(dest: Path, template: LocalGroup) -> Renderer:
    """Return a renderer for the format that the template's framework loads."""
    checkpoint = template.group.checkpoint
    if is_keras(_detail(template)):
        if len(checkpoint.files) > 1:
            raise UsageError("the template is in shards; save it as one file")
        file = checkpoint.files[0]
        _require_suffix(dest, next((it for it in _KERAS_SUFFIXES if file.endswith(it)), Path(file).suffix), "Keras")
        return functools.partial(refill, template.members[file].open(), template.group.tensors)
    if checkpoint.format == params_file.FORMAT:
        _require_suffix(dest, ".params", "MXNet")
        return functools.partial(params_file.render, numpy_shape=bool(checkpoint.metadata.get("numpy_shape")))
    if dest.name.endswith((".params", *_KERAS_SUFFIXES)):
        raise UsageError(f"the template is not from the framework that loads {dest.name}")
    return _renderer(dest)


def _require_suffix(dest: Path, suffix: str, framework: str) -> None:
    if not dest.name.endswith(suffix):
        raise UsageError(f"with this {framework} template, the name {dest} must end in {suffix}")


def _write(dest: Path, content: Source, inputs: Sequence[LocalGroup]) -> None:
    def require_unchanged() -> None:
        for each in inputs:
            each.require_unchanged()

    if not dest.parent.is_dir():
        raise UsageError(f"{dest.parent} is not a directory")
    with durable.whole_file(str(dest), check=require_unchanged) as file:
        file.writelines(blocks(content))
