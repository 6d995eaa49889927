"""The files that a step is saved as."""

import json
import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from ckptfs.adapters import metadata as small_values
from ckptfs.adapters import registry
from ckptfs.adapters.dtypes import itemsize
from ckptfs.adapters.layout import Array, Source
from ckptfs.adapters.sources import BytesSource, Concat, Slice
from ckptfs.api.state.tensors import is_kept_as_bytes
from ckptfs.catalog import end_markers, file_names
from ckptfs.errors import UsageError
from ckptfs.writing.saver import NewFile

VERSION = 1
METADATA = end_markers.API_METADATA
TENSORS = ".safetensors"
SUMMARY = "ckptfs-metadata.safetensors"  # has no tensors, only a header
RANKS = "ranks"  # in a distributed step, the key of the tensors that ranks have for themselves


def objects_file(rank: int = 0) -> str:
    return f"ckptfs-objects{_of_rank(rank)}.json"


def tensors_file(name: str, rank: int = 0) -> str:
    return f"{name}{_of_rank(rank)}{TENSORS}"


def directory_name(step: int, prefix: str = "step-") -> str:
    """A number that would read as a date gets a leading zero."""
    name = f"{prefix}{step}"
    return name if file_names.numbered(name, directory=True) else f"{prefix}0{step}"


def json_metadata(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    """`metadata` as JSON gives it back. Tensors, such as a loss, become numbers."""

    def number(value: Any) -> Any:
        value = value.numpy() if hasattr(value, "numpy") and not hasattr(value, "tolist") else value
        if not hasattr(value, "tolist"):
            raise TypeError(f"it holds a {type(value).__name__}")
        return value.tolist()

    try:
        if not isinstance(metadata, Mapping | None):
            raise TypeError(f"it is a {type(metadata).__name__}")
        found: dict[str, Any] = json.loads(json.dumps(dict(metadata or {}), default=number))
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"metadata must be a dict of what JSON can hold: {error}") from None
    return found


def summary(step: int, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The small values of `metadata`, as index.json shows them and as retention ranks by them."""
    values = small_values.scalars(metadata.items())
    inner = metadata.get("metrics")
    # Of a step with several files and no model, only "metrics" shows, so every number is listed there too.
    scores = {**values, **(small_values.scalars(inner.items()) if isinstance(inner, Mapping) else {})}
    metrics = {
        key: value for key, value in scores.items() if type(value) in (int, float) and key not in ("step", "epoch")
    }
    return small_values.with_counters(values) | {"step": step} | ({"metrics": metrics} if metrics else {})


def json_file(value: Any) -> NewFile:
    return NewFile(BytesSource(json.dumps(value).encode() + b"\n"))


def safetensors_file(arrays: Sequence[Array], about: Mapping[str, Any]) -> NewFile:
    rendered = registry.renderers()[TENSORS]([_as_bytes(array) for array in arrays])
    start = 8 + int.from_bytes(rendered.read(0, 8), "little")
    header = msgspec.json.decode(rendered.read(8, start - 8))
    header["__metadata__"] |= {key: it if isinstance(it, str) else json.dumps(it) for key, it in about.items()}
    header["__metadata__"]["format"] = "pt"
    text = msgspec.json.encode(header)
    text += b" " * (-len(text) % 8)
    data: Source = Slice(rendered, start, rendered.size - start)
    return described(Concat([struct.pack("<Q", len(text)) + text, (data.size, lambda: data)]), about)


def described(source: Source, about: Mapping[str, Any]) -> NewFile:
    """A checkpoint whose stored index has `about`: a safetensors header has only text, and MXNet's has none."""
    return NewFile(source, layout=msgspec.structs.replace(registry.inspect(source), metadata=dict(about)))


def _as_bytes(array: Array) -> Array:
    if not is_kept_as_bytes(array.dtype):
        return array
    return replace(array, dtype="uint8", shape=(*array.shape, itemsize(array.dtype)))


def _of_rank(rank: int) -> str:
    return f".rank{rank}" if rank else ""
