"""Keras' `.keras` archives: a zip of `metadata.json`, `config.json` and `model.weights.h5`."""

from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from ckptfs.adapters import hdf5, keras_shards, limits, zips
from ckptfs.adapters.keras_layers import FORMAT, load_spec
from ckptfs.adapters.layout import MAX_HEADER_BYTES, Adapter, Layout, Part, Source
from ckptfs.adapters.metadata import scalars
from ckptfs.adapters.sources import read_exactly
from ckptfs.errors import FormatError, Truncated

_METADATA, _CONFIG, _WEIGHTS = "metadata.json", "config.json", "model.weights.h5"
_METADATA_START = b'{"keras_version"'


def claims(source: Source) -> bool:
    with suppress(FormatError):
        first = zips.first_name(source)
        if first == _METADATA and source.read(zips.local_header(source, 0)[1], len(_METADATA_START)) == _METADATA_START:
            return True
        if first in (_METADATA, _CONFIG, _WEIGHTS, "assets/"):  # packed again by another tool
            return {_CONFIG, _WEIGHTS} <= {entry.name for entry in zips.members(source)}
    return False


def inspect(source: Source) -> Layout:
    entries = {entry.name: entry for entry in zips.members(source)}
    if _WEIGHTS not in entries:
        raise FormatError(f"is a Keras archive without {_WEIGHTS}")
    weights = entries[_WEIGHTS]

    def text(name: str) -> bytes:
        if name not in entries:
            return b""
        if entries[name].size > MAX_HEADER_BYTES:
            raise FormatError(f"has a {name} of more than {MAX_HEADER_BYTES >> 20} MiB")
        limits.check_json(member := zips.open_member(source, entries[name]), 0, entries[name].size)
        return read_exactly(member, 0, entries[name].size)

    def moved(part: Part) -> Part:
        if weights.method == zips.STORED:
            return replace(part, offset=weights.offset + part.offset)
        if part.encoding:
            raise FormatError(f"has filtered datasets in a compressed {_WEIGHTS}")
        inner = zips.member_part(weights, part.offset, part.length)
        return replace(part, offset=inner.offset, length=inner.length, encoding=inner.encoding, detail=inner.detail)

    model = load_spec(text(_CONFIG))
    try:
        layout = hdf5.inspect(zips.open_member(source, weights), model)
    except Truncated as error:  # the archive is finished, so no more will come
        raise FormatError(f"its {_WEIGHTS} {error}") from None
    tensors = tuple(replace(tensor, parts=tuple(map(moved, tensor.parts))) for tensor in layout.tensors)
    spans = layout.spans if weights.method == zips.STORED else ()
    spans = tuple(replace(span, offset=weights.offset + span.offset) for span in spans)
    problem = layout.problem or ("" if model.kind else f"its {_CONFIG} cannot be read, so some names are positions")
    try:
        metadata = scalars(msgspec.json.decode(text(_METADATA) or b"{}", type=dict[str, Any]).items())
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        metadata, problem = {}, problem or f"its {_METADATA} cannot be read"
    return Layout(FORMAT, tensors, spans, metadata, layout.detail, problem)


ADAPTER = Adapter(FORMAT, claims, inspect, join=keras_shards.join)
