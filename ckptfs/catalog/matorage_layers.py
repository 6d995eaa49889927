"""The objects of a matorage save, one for each tensor, as one checkpoint.

An object has no record of its tensor's name. In an arranged tree its file name has that, and the object's key.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from urllib.parse import quote

from msgspec import structs

from ckptfs.adapters import registry
from ckptfs.adapters.layout import OPTIMIZER, Checkpoint, Member, Tensor
from ckptfs.catalog.escapes import unescape
from ckptfs.store.log.entries import Path

FORMAT = "matorage"
METADATA = "metadata.json"

# With this ending, no layer's name can make the file look temporary, or like a shard.
_NAME = re.compile(
    r"(?:.*/)?(?P<save>[^/=]+)=(?P<layer>[^/=]+)\.matorage-(?P<kind>model|optimizer)(?P<unlisted>-unlisted)?\.h5"
)
_TORCH_STATE = re.compile(r"([0-9]+)/([^/]+)")
_NAMED_FAULTS = 3


def file_name(save: Path, layer: Path, kind: str, listed: bool) -> str:
    """The name in an arranged tree of the object at `save + layer`."""
    place = "=".join(quote("/".join(path), safe="", errors="surrogatepass") for path in (save, layer))
    return f"{place}.matorage-{kind}{'' if listed else '-unlisted'}.h5"


def origin(name: str) -> tuple[Path, Path] | None:
    """The `save` and `layer` behind a file's name or path; None for a file that is no part of a matorage save."""
    match = _NAME.fullmatch(name)
    return (tuple(unescape(match["save"]).split("/")), tuple(unescape(match["layer"]).split("/"))) if match else None


def join(members: Mapping[str, Member]) -> Iterator[Checkpoint]:
    directories: dict[str, list[re.Match[str]]] = defaultdict(list)
    for name in members:
        if name.endswith(".h5") and (match := _NAME.fullmatch(name)):
            directories[name.rpartition("/")[0]].append(match)
    return (_checkpoint(directory, matches, members) for directory, matches in directories.items())


def _checkpoint(directory: str, matches: list[re.Match[str]], members: Mapping[str, Member]) -> Checkpoint:
    names = tuple(match[0] for match in matches)
    tensors: list[Tensor] = []
    faults = [f"{METADATA} does not list this save"] if matches[0]["unlisted"] else []
    for match in matches:
        file = registry.single(match[0], members[match[0]])
        kind, layer = match["kind"], unescape(match["layer"])
        tensor = next((tensor for tensor in file.tensors if tensor.name == kind), None)
        if tensor is None:
            faults.append(f"{layer!r}: {file.problem or f'is not an HDF5 file with the dataset /{kind}'}")
            continue
        if kind == OPTIMIZER and (state := _TORCH_STATE.fullmatch(layer)):
            layer = state.expand(r"state.\1.\2")  # as in a file from torch.save
        tensors.append(structs.replace(tensor, group=kind, name=layer))
    if len(faults) > _NAMED_FAULTS:
        faults[_NAMED_FAULTS:] = [f"and {len(faults) - _NAMED_FAULTS:,} more"]
    return Checkpoint(directory, FORMAT, names, tuple(tensors), incomplete="; ".join(faults))
