"""Finds the adapter for a file, and the checkpoints in a set of files."""

import functools
import importlib
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress

from msgspec.structs import replace

from ckptfs import adapters
from ckptfs.adapters.layout import (
    MAX_TENSORS,
    Adapter,
    Checkpoint,
    Decoder,
    Layout,
    Member,
    Renderer,
    Source,
    Span,
    Stream,
    Tensor,
)
from ckptfs.errors import Damaged, FormatError, StoreError, Truncated

_NOT_FORMATS = ("translation",)  # folders that are not worth importing


@functools.cache
def all_adapters() -> tuple[Adapter, ...]:
    """The `ADAPTER` of each module that has one, in this package and in its folders."""
    names = [name for directory in adapters.__path__ for name in _modules(directory, adapters.__name__)]
    return tuple(module.ADAPTER for module in map(importlib.import_module, names) if hasattr(module, "ADAPTER"))


def _modules(directory: str, package: str) -> Iterator[str]:
    """pkgutil takes a directory that cannot be read for an empty one, and files would then be stored with no index."""
    for name in sorted(os.listdir(directory)):
        stem, suffix = os.path.splitext(name)
        if stem.startswith("_") or not stem.isidentifier() or stem in _NOT_FORMATS:
            continue
        if suffix == ".py":
            yield f"{package}.{stem}"
        elif os.path.isfile(os.path.join(directory, name, "__init__.py")):
            yield from _modules(os.path.join(directory, name), f"{package}.{name}")


def claiming(source: Source, likely: str = "") -> Adapter | None:
    """The adapter of a file, which may be cut short."""
    candidates = sorted(all_adapters(), key=lambda adapter: adapter.format != likely)
    return next((adapter for adapter in candidates if adapter.claims(source)), None)


def inspect(source: Source, likely: str = "") -> Layout:
    """The layout of any file. What is wrong with its bytes is a `problem`; only a failure to read them raises.

    The adapter of the `likely` format is asked first, which spares the reads with which the others would look at it.
    """
    adapter = claiming(source, likely)
    if adapter is None:
        return Layout()
    try:
        layout = adapter.inspect(source)
    except FormatError as error:
        return Layout(adapter.format, problem=str(error), truncated=isinstance(error, Truncated))
    except (StoreError, Damaged, OSError):
        raise
    except Exception as error:  # a parser's mistake must not stop the file from being stored
        return Layout(adapter.format, problem=f"cannot be parsed: {error!r}")
    if len(layout.tensors) > MAX_TENSORS:
        return Layout(adapter.format, problem=f"has more than {MAX_TENSORS:,} tensors")
    return layout


def outline(stream: Stream) -> Iterator[Span]:
    """The spans of a file that is still being written, as far as its format tells them in advance."""
    for adapter in all_adapters():
        if adapter.outline:
            with suppress(FormatError):
                yield from adapter.outline(stream)


def gather(members: Mapping[str, Member]) -> list[Checkpoint]:
    """Every checkpoint among `members`, in order of path."""
    found = [checkpoint for adapter in all_adapters() if adapter.join for checkpoint in adapter.join(members)]
    joined = {name for checkpoint in found for name in checkpoint.files}
    found += [single(name, member) for name, member in members.items() if member.format and name not in joined]
    return sorted(found, key=lambda checkpoint: checkpoint.path)


def single(name: str, member: Member) -> Checkpoint:
    """The checkpoint that one file is on its own."""
    layout = member.layout()
    tensors = tuple([in_file(tensor, name) for tensor in layout.tensors])
    incomplete = f"{name} is cut short" if layout.truncated else ""
    return Checkpoint(name, layout.format, (name,), tensors, layout.metadata, layout.problem, incomplete)


def in_file(tensor: Tensor, name: str) -> Tensor:
    """A tensor of a layout, as one of a checkpoint: each part names the member that holds it."""
    parts = tuple([replace(part, file=name) for part in tensor.parts])
    group, dtype, shape = _shared(tensor.group, tensor.dtype, tensor.shape)
    return Tensor(group, tensor.name, dtype, shape, parts)


@functools.lru_cache(1024)
def _shared(group: str, dtype: str, shape: tuple[int, ...]) -> tuple[str, str, tuple[int, ...]]:
    """Interns these values, of which a decoded layout has a copy for each tensor."""
    return group, dtype, shape


def decoder(encoding: str) -> Decoder:
    for adapter in all_adapters():
        if encoding in adapter.decoders:
            return adapter.decoders[encoding]
    raise FormatError(f"the tensor encoding {encoding!r} is unknown to this version of ckptfs")


def renderers() -> dict[str, Renderer]:
    """The formats that can be written, by file suffix."""
    return {suffix: render for adapter in all_adapters() for suffix, render in adapter.renderers.items()}
