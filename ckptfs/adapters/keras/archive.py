"""Keras' `.keras` archives: a zip of `metadata.json`, `config.json` and `model.weights.h5`."""

from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from ckptfs.adapters import limits
from ckptfs.adapters.containers import zip_reader
from ckptfs.adapters.keras import h5_file, sharded_weights
from ckptfs.adapters.keras.layer_graph import with_graph
from ckptfs.adapters.keras.layer_specs import FORMAT, load_spec
from ckptfs.adapters.layout import MAX_HEADER_BYTES, Adapter, Layout, Part, Source
from ckptfs.adapters.metadata import scalars
from ckptfs.adapters.sources import read_exactly
from ckptfs.errors import FormatError, Truncated

_METADATA, _CONFIG, _WEIGHTS = "metadata.json", "config.json", "model.weights.h5"
_METADATA_START = b'{"keras_version"'


def claims(source: Source) -> bool:
    with suppress(FormatError):
        first = zip_reader.first_name(source)
        if (
            first == _METADATA
            and source.read(zip_reader.local_header(source, 0)[1], len(_METADATA_START)) == _METADATA_START
        ):
            return True
        if first in (_METADATA, _CONFIG, _WEIGHTS, "assets/"):  # packed again by another tool
            return {_CONFIG, _WEIGHTS} <= {entry.name for entry in zip_reader.members(source)}
    return False


def inspect(source: Source) -> Layout:
    entries = {entry.name: entry for entry in zip_reader.members(source)}
    if _WEIGHTS not in entries:
        raise FormatError(f"is a Keras archive without {_WEIGHTS}")
    weights = entries[_WEIGHTS]

    def text(name: str) -> bytes:
        if name not in entries:
            return b""
        if entries[name].size > MAX_HEADER_BYTES:
            raise FormatError(f"has a {name} of more than {MAX_HEADER_BYTES >> 20} MiB")
        limits.check_json(member := zip_reader.open_member(source, entries[name]), 0, entries[name].size)
        return read_exactly(member, 0, entries[name].size)

    def moved(part: Part) -> Part:
        return zip_reader.part_of_member(weights, part)

    model = load_spec(text(_CONFIG))
    try:
        layout = h5_file.inspect(zip_reader.open_member(source, weights), model)
    except Truncated as error:  # the archive is finished, so no more will come
        raise FormatError(f"its {_WEIGHTS} {error}") from None
    tensors = tuple(replace(tensor, parts=tuple(map(moved, tensor.parts))) for tensor in layout.tensors)
    spans = layout.spans if weights.method == zip_reader.STORED else ()
    spans = tuple(replace(span, offset=weights.offset + span.offset) for span in spans)
    problem = layout.problem or ("" if model.kind else f"its {_CONFIG} cannot be read, so some names are positions")
    try:
        metadata = scalars(msgspec.json.decode(text(_METADATA) or b"{}", type=dict[str, Any]).items())
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        metadata, problem = {}, problem or f"its {_METADATA} cannot be read"
    return Layout(FORMAT, tensors, spans, metadata, with_graph(layout.detail, model), problem)


ADAPTER = Adapter(FORMAT, claims, inspect, join=sharded_weights.join)
