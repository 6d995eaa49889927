"""A step, as the states of the objects that were saved in it."""

import functools
import json
from dataclasses import dataclass
from typing import Any

from ckptfs.adapters import registry
from ckptfs.adapters.layout import MAX_HEADER_BYTES
from ckptfs.adapters.torch import dcp
from ckptfs.api.state import encoding
from ckptfs.api.state.tensor_fetch import StoredTensor, locate
from ckptfs.api.steps import file_layout, framework_files
from ckptfs.catalog.step import Step
from ckptfs.errors import FormatError, NotFound, UsageError
from ckptfs.store.log.entries import Content


@dataclass(frozen=True)
class SavedTable:
    """The files of an embedding table: the tensors of each rank's part."""

    parts: list[dict[str, StoredTensor]]


class SavedStep:
    """`rank` of `world` processes gets its own objects where as many saved the step, and otherwise those of rank 0."""

    def __init__(self, step: Step, rank: int = 0, world: int = 1) -> None:
        self.step, self._rank, self._world = step, rank, world
        self.label = f"{step.model}/{step.name}"

    @property
    def metadata(self) -> dict[str, Any]:
        return self._json(file_layout.METADATA) if file_layout.METADATA in self.step.files else dict(self.step.metadata)

    @property
    def is_flattened(self) -> bool:
        """Whether torch.distributed.checkpoint took its objects apart, and not ckptfs."""
        return not self._description and any(it.format == dcp.FORMAT for it in self.step.grouping.checkpoints)

    def state(self, name: str, is_model: bool = False) -> Any:
        if not self._description:
            return framework_files.state(self.step, name, is_model)
        if name not in self._description["objects"]:
            raise NotFound(f"{self.label} has no {name!r}: it has {', '.join(map(repr, self._description['objects']))}")
        tree = self._description["objects"][name]
        if isinstance(tree, dict) and "table" in tree:
            return SavedTable([self.file(file_layout.tensors_file(name, rank)) for rank in range(tree["table"])])
        own = functools.cache(lambda: self.file(file_layout.tensors_file(name)))

        def find(tensor: str) -> StoredTensor:
            if (world := self._description["world"]) > 1:
                read = self._items.get((file_layout.RANKS, f"{self._description['rank']}.{name}.{tensor}"))
                if read and world != self._world:
                    raise UsageError(
                        f"{f'{name}.{tensor}'!r} differs among the {world} ranks that saved {self.label}: "
                        f"load it with {world} ranks"
                    )
                found = (read or self._items.get((name, tensor), lambda: None))()
            else:
                found = own().get(tensor)
            if not isinstance(found, StoredTensor):
                raise FormatError(f"the files of {self.label} lack the tensor {f'{name}.{tensor}'!r}")
            return found

        try:
            return encoding.decode(tree, find)
        except (LookupError, TypeError, ValueError, AttributeError, StopIteration, RecursionError):
            raise FormatError(f"{self.label} has a damaged description of {name!r}") from None

    def tensor(self, group: str, name: str) -> StoredTensor:
        """A tensor that models/ shows, in its own dtype where its file holds it as bytes."""
        tensor = self.step.grouping.groups[group].tensors[name]
        stored = locate(self.step, tensor)
        if stored.dtype != "uint8" or not (self._description and tensor.parts):
            return stored
        trees = self._description["objects"]
        owner = tensor.parts[0].file.removesuffix(file_layout.TENSORS)
        return encoding.with_saved_dtype(stored, name, trees.get(owner if owner in trees else group))

    def file(self, name: str) -> dict[str, StoredTensor]:
        """The tensors of one file."""
        layout = self.step.reader.contents.layout(self._content(name))
        return {tensor.name: locate(self.step, registry.in_file(tensor, name)) for tensor in layout.tensors}

    def text(self, name: str) -> bytes:
        content = self._content(name)
        if content.size > MAX_HEADER_BYTES:
            raise FormatError(f"{name} of {self.label} is larger than {MAX_HEADER_BYTES >> 20} MiB")
        return self.step.reader.contents.open(content).read(0, content.size)

    @functools.cached_property
    def _description(self) -> dict[str, Any]:
        """Empty for a step that was saved in another way."""
        if file_layout.objects_file() not in self.step.files:
            return {}
        found = self._json(file_layout.objects_file())
        if found.get("version") != file_layout.VERSION:
            raise FormatError(f"{self.label} was saved by a later version of ckptfs")
        if self._rank and found["world"] == self._world:
            return self._json(file_layout.objects_file(self._rank))
        return found

    @functools.cached_property
    def _items(self) -> dict[tuple[str, ...], framework_files.Thunk]:
        found = (it for it in self.step.grouping.checkpoints if it.format == dcp.FORMAT)
        return {path: read for it in found for path, read in framework_files.distributed_tensors(self.step, it).items()}

    def _content(self, name: str) -> Content:
        if name not in self.step.files:
            raise FormatError(f"{self.label} lacks its file {name}")
        return self.step.files[name].content

    def _json(self, name: str) -> dict[str, Any]:
        try:
            found = json.loads(self.text(name))
        except (ValueError, RecursionError):
            found = None
        if not isinstance(found, dict):
            raise FormatError(f"{name} of {self.label} is not a JSON object")
        return found
