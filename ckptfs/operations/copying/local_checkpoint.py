"""Opens a checkpoint by an ordinary path: a file, the prefix of several, a directory, or a step of a mount."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ckptfs.adapters import registry
from ckptfs.adapters.arrays import bind
from ckptfs.adapters.layout import MODEL, Array, Member
from ckptfs.adapters.sources import FileSource
from ckptfs.catalog import file_names
from ckptfs.catalog.groups import INDEX, LAYERS, SOURCE, Group, Grouping, group_tensors
from ckptfs.catalog.scanning import LATEST
from ckptfs.errors import CkptfsError, FormatError, NotFound, UsageError


@dataclass(frozen=True)
class LocalGroup:
    """One group of a checkpoint's tensors, and the files that it was read from."""

    name: str
    group: Group
    others: tuple[str, ...]  # the names of the checkpoint's other groups
    members: Mapping[str, Member]
    paths: Mapping[Path, tuple[int, int]]  # with each one's size and time when it was opened

    @property
    def arrays(self) -> list[Array]:
        return [bind(tensor, lambda name: self.members[name].open()) for tensor in self.group.tensors.values()]

    def require_unchanged(self) -> None:
        for path, version in self.paths.items():
            if _version(path) != version:
                raise CkptfsError(f"{path} changed while it was being read; try again")


def open_group(path: Path, name: str | None = None) -> LocalGroup:
    """Open the group called `name`, by default the model, without reading tensor data."""
    files = _files(path)
    versions = {file: _version(file) for file in files.values()}
    members = {member: _member(file) for member, file in files.items()}
    grouping = group_tensors(members)
    if path.is_dir() and name is None and (saves := _saves_among(grouping)):
        if "config.json" not in members:
            raise UsageError(f"{path} holds several steps: name one, such as {path / saves[-1]}")
        # As from_pretrained reads a Trainer's output directory.
        grouping = group_tensors({file: each for file, each in members.items() if file.split("/")[0] not in saves})
    if path.is_file() and len(grouping.checkpoints) > 1:  # its namesakes are other ranks, or left from an earlier save
        own = {
            file for checkpoint in grouping.checkpoints if path.name in checkpoint.files for file in checkpoint.files
        }
        grouping = group_tensors({file: members[file] for file in own})
    name = _choose(path, grouping, name)
    group = grouping.groups[name]
    if group.checkpoint.incomplete:
        raise FormatError(f"{path} is incomplete: {group.checkpoint.incomplete}")
    used = {files[member]: versions[files[member]] for member in group.checkpoint.files if member in files}
    return LocalGroup(name, group, tuple(other for other in grouping.groups if other != name), members, used)


def _saves_among(grouping: Grouping) -> list[str]:
    """Return the names in a directory that are steps, in order, if there is more than one step."""
    names = {checkpoint.path.split("/")[0] for checkpoint in grouping.checkpoints}
    found = sorted((each.number, name) for name in names if (each := file_names.numbered(name)) and each.unit)
    return [name for _, name in found] if found and found[0][0] != found[-1][0] else []


def _choose(path: Path, grouping: Grouping, name: str | None) -> str:
    groups = list(grouping.groups)
    if not groups:
        reasons = [f"{file} {problem}" for file, problem in grouping.problems.items()]
        raise FormatError(f"{path} holds no tensors that ckptfs reads" + "".join(f": {it}" for it in reasons[:1]))
    listed = ", ".join(map(repr, groups[:12])) + ", ..." * (len(groups) > 12)
    if name is not None:
        name = MODEL if name == LAYERS and name not in groups else name
        if name not in groups:
            raise NotFound(f"{path} has no group {name!r}; it has {listed}")
        return name
    if MODEL in groups:
        return MODEL
    if grouping.incomplete:
        raise FormatError(f"{path} is incomplete: {grouping.incomplete[0]}")
    if len(groups) == 1 and not path.is_dir():
        return groups[0]
    raise UsageError(f"no group of {path} is clearly the model; it has {listed}")


def _files(path: Path) -> dict[str, Path]:
    if path.is_dir():
        files = dict(_walk(path / SOURCE, "", frozenset())) if _is_mounted_step(path) else None
        return files or dict(_walk(path, "", frozenset()))
    save = _save_name(path)
    if path.is_file() and save == path.name and not save.endswith(".index"):
        return {path.name: path}
    saves = {save} if path.exists() else {save, f"{save}.index"}
    siblings = sorted(path.parent.iterdir()) if path.parent.is_dir() else []
    files = {file.name: file for file in siblings if _save_name(file) in saves and file.is_file()}
    if not files:
        raise NotFound(f"{path} is not a file, a directory or the prefix of a checkpoint")
    return files


def _save_name(path: Path) -> str:
    index = file_names.keras_index(path.name)
    return file_names.save_name(index if index and path.with_name(index).exists() else path.name)


def _is_mounted_step(path: Path) -> bool:
    """Return whether `path` is a step in a mount, where only source/ need be read. A copy's layers may be edited."""
    in_models = any(each.name == "models" and each.with_name("runs").is_dir() for each in path.resolve().parents)
    return in_models and (path / SOURCE).is_dir() and (path / INDEX).is_file()


def _walk(directory: Path, prefix: str, above: frozenset[Path]) -> Iterator[tuple[str, Path]]:
    """Yield the files below a directory, following symbolic links but not cycles."""
    if (real := directory.resolve()) not in above:
        for child in sorted(directory.iterdir()):
            if file_names.is_temporary(child.name) or child.name == ".git":
                continue
            if child.is_dir():
                if _is_mounted_step(child):
                    example = directory / LATEST if (directory / LATEST).exists() else child
                    raise UsageError(f"{directory} is a model: name one of its steps, such as {example}")
                yield from _walk(child, f"{prefix}{child.name}/", above | {real})
            elif child.is_file():
                yield prefix + child.name, child


def _member(path: Path) -> Member:
    source = FileSource(path)
    layout = registry.inspect(source)
    return Member(layout.format, source.size, lambda: layout, functools.partial(FileSource, path))


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
