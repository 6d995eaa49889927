"""HDF5 files: Keras' `.weights.h5` and `.h5`, and any other file of arrays."""

from msgspec.structs import replace

from ckptfs.adapters.containers.hdf5 import writer
from ckptfs.adapters.containers.hdf5.contents import read_contents, spans
from ckptfs.adapters.containers.hdf5.filters import DECODERS
from ckptfs.adapters.containers.hdf5.superblock import SIGNATURE, find_superblock
from ckptfs.adapters.keras import legacy_names, weight_names
from ckptfs.adapters.keras.layer_specs import LayerSpec
from ckptfs.adapters.layout import Adapter, Layout, Source
from ckptfs.errors import FormatError

FORMAT = "hdf5"


def claims(source: Source) -> bool:
    try:
        return find_superblock(source) is not None
    except FormatError:
        return source.read(0, len(SIGNATURE)) == SIGNATURE


def inspect(source: Source, model: LayerSpec | None = None) -> Layout:
    """`model` is the configuration that came with a Keras weights file."""
    contents = read_contents(source)
    portable = weight_names.with_slashes(contents)
    if names := weight_names.object_names(portable):
        layout = weight_names.describe(portable.tensors, names, model or LayerSpec())
    else:
        layout = legacy_names.describe(contents) or Layout(FORMAT, tuple(contents.tensors))
    version = contents.groups.get("", {}).get("keras_version")
    metadata = {"keras_version": version[0]} if version else {}
    return replace(
        layout,
        spans=spans(contents.tensors),
        metadata=metadata,
        problem=contents.problem,
        truncated=contents.unfinished,
    )


ADAPTER = Adapter(FORMAT, claims, inspect, decoders=DECODERS, renderers={".h5": writer.render})
