"""The directories and files of models/."""

import bisect
import functools
import json
import marshal
import math
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from json.encoder import encode_basestring_ascii as _quoted
from typing import Any, TypeVar

from blake3 import blake3

from ckptfs.adapters import registry
from ckptfs.adapters.arrays import bind, widen
from ckptfs.adapters.dtypes import is_native
from ckptfs.adapters.layout import MAX_NESTING, MODEL, Array, Source, Tensor
from ckptfs.adapters.sources import BytesSource
from ckptfs.catalog.escapes import SHORTENED, escape, free_name, unescape
from ckptfs.catalog.groups import INDEX, LAYER_SUFFIXES, LAYERS, SOURCE
from ckptfs.catalog.latest import latest_step
from ckptfs.catalog.loader_paths import RESUME
from ckptfs.catalog.nodes import Blob, Folder, Link, Node
from ckptfs.catalog.scanning import LATEST, Scan
from ckptfs.catalog.step import Reader, Step
from ckptfs.errors import Damaged, FormatError
from ckptfs.store.log.entries import Directory, Path

T = TypeVar("T")

_MODEL_FILES = {f"{MODEL}{suffix}": suffix for suffix in (".safetensors", ".pt", ".npz", ".h5", ".params")}
_RESERVED = frozenset({INDEX, SOURCE, LAYERS, *_MODEL_FILES})

_renderers = functools.cache(registry.renderers)


def root(reader: Reader, top: Scan) -> Folder:
    def child(name: str) -> Node | None:
        return _model(reader, top.directory, name, top.models[name]) if name in top.models else None

    return Folder(top.directory.mtime_ns, lambda: list(top.models), _keeping_last(child))


def _model(reader: Reader, runs: Directory, model: str, scan: Scan) -> Folder:
    mtime_ns = scan.directory.mtime_ns

    def names() -> list[str]:
        has_latest = latest_step(reader, runs, model, scan) is not None
        return [*scan.steps, *scan.models, *scan.aliases, *([LATEST] if has_latest else [])]

    def child(name: str) -> Node | None:
        if name in scan.steps:
            return _step(Step(reader, runs, model, scan.steps[name]))
        if name in scan.models:
            return _model(reader, runs, f"{model}/{name}", scan.models[name])
        if name in scan.aliases:
            return Link(mtime_ns, scan.aliases[name])
        latest = latest_step(reader, runs, model, scan) if name == LATEST else None
        return Link(latest.mtime_ns, latest.name) if latest else None

    return Folder(mtime_ns, names, _keeping_last(child))


def _keeping_last(
    child: Callable[[str], Node | None], may_keep: Callable[[], bool] = lambda: True
) -> Callable[[str], Node | None]:
    """Each call in the mount walks down from the root, and mostly the way that the call before went."""
    last: tuple[str, Node | None] = ("", None)

    def keeping(name: str) -> Node | None:
        nonlocal last
        kept, node = last
        if kept != name and isinstance(node := child(name), Folder) and may_keep():
            last = name, node
        return node

    return keeping


def _step(step: Step) -> Folder:
    # The mount keeps a node for as long as the kernel likes, so none may hold on to a step's tensors.
    again, damaged = step.finder(), False

    def names() -> list[str]:
        step = again()
        files = (name for name in _MODEL_FILES if _model_file(step, name))
        return [INDEX, SOURCE, *([RESUME] if step.pointer_files else []), *_directories(step), *files]

    def child(name: str) -> Node | None:
        nonlocal damaged
        step = again()
        if name == SOURCE:
            return _source(step)
        if name == RESUME and step.pointer_files:
            return _resume(step)
        if name == INDEX:
            return _index_file(step)
        if name in _MODEL_FILES:
            return _model_file(step, name)
        group = _directories(step).get(name)
        damaged = damaged or step.damaged
        return None if group is None else _layers(step, group)

    return Folder(step.mtime_ns, names, _keeping_last(child, lambda: not damaged))


def _directories(step: Step) -> dict[str, str]:
    """The group that each directory of a step shows."""
    reserved = [RESUME] if RESUME in step.grouping.groups and step.pointer_files else []

    def find() -> dict[str, str]:
        groups = step.grouping.groups
        directories = {LAYERS: MODEL} if MODEL in groups else {}
        taken = {*_RESERVED, *reserved}
        for group in sorted(groups.keys() - {MODEL}):
            taken.add(name := free_name(escape(group), taken))
            directories[name] = group
        return directories

    return _remember(step, f"directories beside {reserved}", find, lambda found: 500 + 200 * len(found))


def _source(step: Step) -> Folder:
    collected = step.collected
    target = _link_to(step, step.home or collected.base)
    top = collected.top
    if home := step.home:
        top = tuple(sorted({at[len(home)] for at in map(step.path_of, step.files) if at[: len(home)] == home}))

    def child(name: str) -> Node | None:
        index = bisect.bisect_left(top, name)
        return Link(collected.mtime_ns, f"{target}/{name}") if name in top[index : index + 1] else None

    return Folder(step.mtime_ns, lambda: top, child)


def _resume(step: Step) -> Folder:
    """A parent directory in which the step is the only one, for a loader that takes a parent."""
    path, mtime_ns = step.own_path, step.mtime_ns
    nodes: dict[str, Node] = {path[-1]: Link(mtime_ns, _link_to(step, path))}
    for name, text in step.pointer_files.items():
        nodes[name] = Blob(mtime_ns, len(text), text, functools.partial(BytesSource, text))
    return Folder(mtime_ns, nodes.keys, nodes.get)


def _link_to(step: Step, path: Path) -> str:
    """The target of a link from a directory in a step of models/ to a path below runs/."""
    return "../" * (step.model.count("/") + 4) + "/".join(("runs", *path))


def _layers(step: Step, group: str) -> Folder:
    again, open_file, mtime_ns, digest = _finder(step), step.open_file, step.mtime_ns, _digest(step, group)
    remembered = weakref.ref(step.grouping.groups[group])

    def tensors() -> Mapping[str, Tensor]:
        return (remembered() or again().grouping.groups[group]).tensors

    def child(name: str) -> Node | None:
        stem, dot, extension = name.rpartition(".")
        suffix, own_name = dot + extension, _long_names(again()).get(stem) if SHORTENED in stem else unescape(stem)
        if suffix not in LAYER_SUFFIXES or own_name is None or escape(own_name) != stem:
            return None
        if (tensor := tensors().get(own_name)) is None:
            return None
        render = functools.partial(_open_layer, tensor, open_file, suffix)
        try:
            size = _npy_size(tensor.dtype, tensor.shape) if suffix == ".npy" else render().size
        except FormatError:
            return None
        return Blob(mtime_ns, size, (name, digest), render)

    return Folder(mtime_ns, lambda: [_layer_name(tensor) for tensor in tensors().values()], child)


def _finder(step: Step) -> Callable[[], Step]:
    """Gives the step again with the same tensors, or raises."""
    again, damaged = step.finder(), step.damaged

    def same() -> Step:
        found = again()
        if found.grouping and found.damaged and not damaged:
            raise Damaged(f"an index of {found.model}/{found.name} is damaged in the store")
        return found

    return same


def _long_names(step: Step) -> dict[str, str]:
    """The tensor name behind each shortened file name."""

    def find() -> dict[str, str]:
        names = (name for each in step.grouping.groups.values() for name in each.tensors)
        return {short: name for name in names if SHORTENED in (short := escape(name))}

    return _remember(step, "shortened", find, lambda found: 500 + 400 * len(found))


def _layer_name(tensor: Tensor) -> str:
    reserved = tensor.name == "__metadata__"  # in safetensors
    return escape(tensor.name) + (".npy" if reserved else _listed_suffix(tensor.dtype))


@functools.lru_cache(256)
def _listed_suffix(dtype: str) -> str:
    if not is_native(dtype):
        with suppress(FormatError):
            _render_layer(_empty(dtype, ()), ".safetensors")
            return ".safetensors"
    return ".npy"


def _open_layer(tensor: Tensor, open_file: Callable[[str], Source], suffix: str) -> Source:
    return _render_layer(bind(tensor, open_file), suffix)


def _render_layer(array: Array, suffix: str) -> Source:
    return _renderers()[suffix]([widen(array) if suffix == ".npy" else array])


@functools.lru_cache(4096)
def _npy_size(dtype: str, shape: tuple[int, ...]) -> int:
    return _render_layer(_empty(dtype, shape), ".npy").size


def _empty(dtype: str, shape: tuple[int, ...]) -> Array:
    """An array to measure a file by. Renderers do not open it."""
    return Array("layer", dtype, shape, _nothing)


def _nothing() -> Source:
    return BytesSource(b"")


def _digest(step: Step, group: str) -> bytes:
    """Equal only for groups with the same names and bytes, which follow from their files and their key in them."""

    def digest() -> bytes:
        found, files = step.grouping.groups[group], step.files
        versions = [(name, files[name].content.id) for name in found.checkpoint.files]
        key = next(iter(found.tensors.values())).group
        return blake3(ascii((versions, key, list(found.tensors))).encode()).digest(16)

    return _remember(step, f"digest of {group}", digest, lambda _: 500)


def _form(step: Step) -> bytes:
    """Equal for equal groups, names, dtypes and shapes. The steps of a run share what follows from those alone."""

    def digest() -> bytes:
        groups = step.grouping.groups.items()
        form = [(name, [(it.name, it.dtype, it.shape) for it in group.tensors.values()]) for name, group in groups]
        return blake3(marshal.dumps(form, 2)).digest(16)  # a later version would tell equal objects from the same

    return _remember(step, "form", digest, lambda _: 500)


def _model_file(step: Step, name: str) -> Blob | None:
    model = step.grouping.model
    # A file of only the layers that have arrived would pass for the whole model.
    if model is None or model.checkpoint.incomplete or step.damaged:
        return None

    def measure() -> dict[str, int]:
        # Renderers open no array to tell a size.
        arrays = [Array(name, tensor.dtype, tensor.shape, _nothing) for name, tensor in model.tensors.items()]
        sizes = {}
        for file, suffix in _MODEL_FILES.items():
            with suppress(FormatError):
                sizes[file] = _renderers()[suffix](arrays).size
        return sizes

    size, again = step.reader.facts.get(("sizes", _form(step)), measure, lambda _: 1000).get(name), _finder(step)

    def render() -> Source:
        return _renderers()[_MODEL_FILES[name]](list(again().arrays().values()))

    return None if size is None else Blob(step.mtime_ns, size, (name, _digest(step, MODEL)), render)


def _index_file(step: Step) -> Blob:
    incomplete, again = step.incomplete, _finder(step)
    what = ascii((INDEX, step.model, step.name, step.number, incomplete))
    head, form = _remember(step, what, lambda: _index_head(step, incomplete), lambda text: 500 + len(text)), _form(step)
    size = step.reader.facts.get((INDEX, form), lambda: len(_index_tensors(step)), lambda _: 500)
    return Blob(step.mtime_ns, len(head) + size, (head, form), lambda: BytesSource(head + _index_tensors(again())))


def _index_head(step: Step, incomplete: list[str]) -> bytes:
    head = {
        "model": step.model,
        "step": step.name if step.number is None else step.number,
        "complete": not incomplete,
        "incomplete": incomplete,
        "problems": step.problems,
        "metadata": step.metadata,
    }
    return "".join(["{\n", *(f'  "{key}": {json.dumps(_finite(value))},\n' for key, value in head.items())]).encode()


def _index_tensors(step: Step) -> bytes:
    """One tensor to a line, so that grep finds it."""

    def write() -> bytes:
        kind = functools.cache(lambda dtype, shape: json.dumps({"dtype": dtype, "shape": shape})[1:])
        lines = (
            f'\n    {{"name": {_quoted(name)}, "group": {_quoted(group)}, '
            f'"file": {_quoted(f"{directory}/{_layer_name(tensor)}")}, {kind(tensor.dtype, tensor.shape)}'
            for directory, group in _directories(step).items()
            for name, tensor in step.grouping.groups[group].tensors.items()
        )
        return f'  "tensors": [{",".join(lines)}\n  ]\n}}\n'.encode()

    return step.reader.texts.get(_form(step), write, lambda text: 500 + len(text))


def _finite(value: Any, depth: int = 0) -> Any:
    """`value` as strict JSON can hold it: NaN and the infinities become null."""
    if depth > MAX_NESTING or (isinstance(value, float) and not math.isfinite(value)):
        return None
    if isinstance(value, Mapping):
        return {str(key): _finite(each, depth + 1) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(each, depth + 1) for each in value]
    return value if value is None or isinstance(value, str | int | float) else repr(value)


def _remember(step: Step, what: str, compute: Callable[[], T], size: Callable[[T], int]) -> T:
    """Something that follows from the step's tensors."""
    if step.grouping and step.damaged:
        return compute()
    return step.reader.facts.get((what, step.collected.digest), compute, size)
