"""Selects tensors of steps and reads them, without fetching the other tensors in their files."""

import fnmatch
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from blake3 import blake3
from msgspec.structs import replace

from ckptfs.adapters.arrays import bind
from ckptfs.adapters.layout import MODEL, Array, Source, Tensor
from ckptfs.catalog.step import Step
from ckptfs.catalog.suggestions import nearest
from ckptfs.errors import FormatError, NotFound
from ckptfs.operations.view import View
from ckptfs.store.data.file_reader import FileReader
from ckptfs.store.log.records import digest_of

T = TypeVar("T")
R = TypeVar("R")
Key = tuple[str, str]  # a group, and a name in it
Progress = Callable[[int, int], None]

_THREADS = 4
_AHEAD = 8 << 20  # all threads' read-ahead together has to fit the store's memory for chunks
_BATCH = 1024


@dataclass(frozen=True)
class Layer:
    view: View
    step: Step
    tensor: Tensor

    @property
    def array(self) -> Array:
        return bind(self.tensor, self._open)

    @property
    def fingerprint(self) -> bytes:
        """A hash that is equal only for equal values. It is made from chunk digests, so no tensor data is read."""
        tensor = self.tensor
        digest = blake3(repr((tensor.dtype, tensor.shape)).encode())
        for part in tensor.parts:
            digest.update(repr(replace(part, file="", offset=0)).encode())
            found = self.view.store.pieces(self.step.files[part.file].content)
            for number in found.covering(part.offset, part.offset + part.length):
                piece = found.pieces[number]
                name = digest_of(piece.literal) if piece.literal else piece.digest
                digest.update(repr((found.starts[number] - part.offset, piece.size, name)).encode())
        return digest.digest()

    def _open(self, file: str) -> Source:
        source = self.view.contents.open_whole(self.step.files[file].content)
        if isinstance(source, FileReader):
            parts = [part for part in self.tensor.parts if part.file == file]
            start, end = min(part.offset for part in parts), max(part.offset + part.length for part in parts)
            source.will_read(start, end, _AHEAD)
        return source


def require_tensors(step: Step) -> None:
    """Refuse a step that shows no tensors, with the reason. A comparison would find no change in it."""
    if not any(group.tensors for group in step.grouping.groups.values()):
        problems = [f"{each.path or '.'} {each.problem}" for each in step.grouping.checkpoints if each.problem]
        files = ", ".join(list(step.files)[:3])
        reasons = step.incomplete or problems or [f"ckptfs finds none in {files}"]
        raise FormatError(f"{step.model}/{step.name} has no tensors to compare: {'; '.join(reasons[:3])}")


def layers_of(
    view: View, steps: Sequence[Step], group: str | None, patterns: Sequence[str] = ()
) -> list[dict[Key, Layer]]:
    """Each step's tensors in `group`, or in all groups with the model first, whose names are or match a pattern."""
    known = sorted({name for step in steps for name in step.grouping.groups}, key=lambda name: (name != MODEL, name))
    if group is not None and group not in known:
        instead = f"--group takes {', '.join(map(repr, known))}" if known else "there are no tensors"
        raise NotFound(f"there is no group {group!r}: {instead}")

    def every(step: Step) -> dict[Key, Layer]:
        groups = step.grouping.groups
        chosen = (name for name in known if name in groups and group in (None, name))
        return {(name, key): Layer(view, step, each) for name in chosen for key, each in groups[name].tensors.items()}

    found = [every(step) for step in steps]
    names = {name for layers in found for _, name in layers}
    wanted = set() if patterns else names
    for pattern in patterns:
        matching = {pattern} & names or {name for name in names if fnmatch.fnmatchcase(name, pattern)}
        if names and not matching:
            raise NotFound(f"no tensor matches {pattern!r}{nearest(pattern, sorted(names))}")
        wanted |= matching
    return [{key: layer for key, layer in layers.items() if key[1] in wanted} for layers in found]


def measure_all(measure: Callable[[T], R], jobs: Sequence[T], sizes: Iterable[int], progress: Progress) -> list[R]:
    """Call `measure` on each job, a few at a time, and report progress by their `sizes`."""
    sizes = list(sizes)
    results, done, total = list[R](), 0, sum(sizes)
    with ThreadPoolExecutor(_THREADS) as pool:
        for start in range(0, len(jobs), _BATCH):
            for result in pool.map(measure, jobs[start : start + _BATCH]):
                done += sizes[len(results)]
                results.append(result)
                progress(done, total)
    return results
