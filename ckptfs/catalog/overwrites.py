"""Finds a save that stopped half-way through overwriting an earlier one, so that a step has files of both.

Times alone do not tell, since a copy writes a step's files in any order. But a copy replaces all of them equally often.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from ckptfs.adapters import optimizers
from ckptfs.adapters.layout import Checkpoint
from ckptfs.adapters.torch import dcp
from ckptfs.catalog import file_names
from ckptfs.catalog.groups import LAYERS, Grouping, is_model_name, is_training_state
from ckptfs.catalog.scanning import Listing
from ckptfs.store.log.entries import Directory, File, find
from ckptfs.system.memo import Memo

_COPY_SECONDS, _COPY_BYTES_A_SECOND = 2.0, 10e6  # the slowest copy that is allowed for
_RANK = re.compile(r"(?i)(?:(?<![a-z])(?<!lora.)(?:rank|shard|[tp]p)[-_=]?|consolidated\.)[0-9]+|[0-9]+(?=-of-[0-9])")


@dataclass(frozen=True)
class Peers:
    """The files of a step that each save writes together. It follows from their bytes, and not from their times."""

    # Pairs of sets: the weights and the optimizer, and each set of ranks' files with itself.
    pairs: tuple[tuple[tuple[str, ...], tuple[str, ...]], ...]
    steps: Mapping[str, int]  # what each file records
    distributed: Mapping[str, tuple[str, ...]]  # the data files of each .metadata of torch.distributed.checkpoint


def find_peers(grouping: Grouping) -> Peers:
    saves = [each for each in grouping.checkpoints if each.format != LAYERS]  # people edit layers one by one
    holds_both = {group.checkpoint.path for name, group in grouping.groups.items() if not is_training_state(name)}
    optimizer = [each for each in saves if optimizers.is_optimizer(each.path) and each.path not in holds_both]
    weights = [each for each in saves if each.path in holds_both]
    if grouping.model:
        weights = [each for each in weights if each.path == grouping.model.checkpoint.path]
    kinds: dict[str, list[str]] = defaultdict(list)
    for name in _tensor_files(saves):
        kinds[_RANK.sub("", name)].append(name)
    pairs = [(tuple(names),) * 2 for names in kinds.values() if names[1:]]
    if weights and optimizer:
        both = tuple(_tensor_files(weights)), tuple(_tensor_files(optimizer))
        pairs += [both, both[::-1]]
    recording = [each for each in saves if type(each.metadata.get("step")) is int] if pairs else []
    return Peers(
        tuple((one, other) for one, other in pairs),
        {name: each.metadata["step"] for each in recording for name in _tensor_files([each])},
        {
            index: tuple(name for name in each.files if name.endswith(".distcp"))
            for each in saves
            if each.format == dcp.FORMAT and (index := posixpath.join(each.path, ".metadata")) in each.files
        },
    )


def ahead_of_metadata(peers: Peers, files: Mapping[str, File]) -> list[str]:
    """Why a distributed checkpoint is incomplete: some ranks began another save, whose .metadata never came."""
    reasons = []
    for index, names in peers.distributed.items():
        marker = files[index]
        older = [name for name in names if files[name].mtime_ns <= marker.mtime_ns]
        newer = [name for name in names if files[name].mtime_ns > marker.mtime_ns]
        if not (older and newer):
            continue
        behind = min(older, key=lambda name: files[name].rewrites)
        replaced = [name for name in newer if files[name].replaced_ns and files[name].rewrites > marker.rewrites]
        # Where the store had .metadata before a file was written, it has also seen whether that file was replaced.
        unseen = [
            name for name in newer if files[name].content.key or not 0 < marker.saved < files[name].mtime_ns / 1e9
        ]
        ahead = [name for name in replaced if files[name].rewrites > files[behind].rewrites]
        if not ahead and (suspects := replaced + unseen) and _is_late(suspects, marker, files):
            ahead = suspects
        if ahead:
            reasons.append(f"{ahead[0]} is of a later save than {behind} and {index}{_cure(index)}")
    return reasons


def mixed(peers: Peers, files: Mapping[str, File]) -> str:
    """Why the step seems to hold files of two saves, or ""."""
    found = (reason for pair in peers.pairs for reason in (_apart(*pair, peers.steps, files), _ahead(*pair, files)))
    return next(filter(None, found), "")


class _OptimizerNames:
    """Those in one directory, kept up with its changes so that a large one is not gone through each time."""

    def __init__(self) -> None:
        self._last: tuple[Directory, set[str]] = Directory(), set()

    def of(self, directory: Directory) -> set[str]:
        earlier, names = self._last
        changed = (name for name in directory.changed_since(earlier) if name.startswith("opt"))
        names = names.union(name for name in changed if optimizers.FILE_STEM.fullmatch(file_names.stem(name)))
        self._last = directory, names
        return names


def apart_from_optimizer(runs: Directory, listing: Listing, memo: Memo) -> str:
    """As `mixed`, for a `model.pt` with an `optimizer.pt` beside it. Without a number, each is a step of its own."""
    weights = {name: file for name, file in listing.entries if isinstance(file, File) and is_model_name(name)}
    directory = find(runs, listing.directory)
    if not (weights and isinstance(directory, Directory)):
        return ""
    names = memo.get((_OptimizerNames, listing.directory), _OptimizerNames, lambda _: 10_000).of(directory)
    optimizer = {name: file for name in sorted(names) if isinstance(file := directory.children.get(name), File)}
    files = weights | optimizer
    return _ahead(weights, optimizer, files) or _ahead(optimizer, weights, files)


def _apart(one: Iterable[str], other: Iterable[str], steps: Mapping[str, int], files: Mapping[str, File]) -> str:
    """Why two sets of files are of different saves, by the steps that they record. One save's may differ by one."""
    high = max(filter(steps.__contains__, one), key=steps.__getitem__, default=None)
    for low in filter(steps.__contains__, other):
        if high and steps[high] - steps[low] > 1 and not _was_touched(low, files[high], files):
            return f"{high} records step {steps[high]} and {low} step {steps[low]}{_cure(low)}"
    return ""


def _ahead(one: Iterable[str], other: Iterable[str], files: Mapping[str, File]) -> str:
    oldest: dict[int, str] = {}  # of those that were replaced so many times
    for name in sorted(other, key=lambda name: files[name].mtime_ns):
        oldest.setdefault(files[name].rewrites, name)
    for name in one:
        file = files[name]
        for rewrites, behind in oldest.items():
            time = files[behind].mtime_ns
            if rewrites < file.rewrites and file.replaced_ns and abs(time - file.replaced_ns) < file.mtime_ns - time:
                return f"{name} was saved again, and {behind} was not{_cure(behind)}"
    return ""


def _was_touched(name: str, other: File, files: Mapping[str, File]) -> bool:
    """Whether a file got its time after `other`, and later than its bytes."""
    file = files[name]
    if 0 < file.saved < file.mtime_ns / 1e9 - _COPY_SECONDS:
        return file.mtime_ns > other.mtime_ns
    return _is_late([name], other, files)


def _is_late(names: Iterable[str], first: File, files: Mapping[str, File]) -> bool:
    """Whether the last of these files was written longer after `first` than a copy of the step would take."""
    last = max(files[name].mtime_ns for name in names)
    size = sum(file.content.size for file in files.values() if first.mtime_ns < file.mtime_ns <= last)
    return (last - first.mtime_ns) / 1e9 > _COPY_SECONDS + size / _COPY_BYTES_A_SECOND


def _tensor_files(saves: Iterable[Checkpoint]) -> Iterator[str]:
    """Without the indexes of shards, which a user may edit."""
    return (name for each in saves for name in each.files if not name.endswith((".json", ".metadata", ".pb")))


def _cure(name: str) -> str:
    return f" (if they do belong together, `touch` {name})"
