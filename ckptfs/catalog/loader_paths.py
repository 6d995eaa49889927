"""What a framework's own loader takes for a step: a file, a directory, or a parent that has a pointer file."""

from collections.abc import Callable, Collection, Mapping, Sequence

from ckptfs.adapters import optimizers
from ckptfs.catalog import file_names, pointers, world_sizes
from ckptfs.catalog.groups import Grouping, is_training_state
from ckptfs.catalog.scanning import DIRECTORY_MARKERS, TRAINER_STATE
from ckptfs.store.log.entries import Directory, File, Path, find

RESUME = "resume"  # in a step of models/: the pointer files that name it, and a link to it
CONFIGS = frozenset({"config.json", "adapter_config.json"})
# Beside one of these, the loader takes the directory and not the file of weights.
_LOADED_BY_DIRECTORY = {*CONFIGS, TRAINER_STATE, *DIRECTORY_MARKERS}


def in_directory(grouping: Grouping, files: Collection[str]) -> str:
    """The path to load of a step that is a directory, relative to it."""
    by_directory = not _LOADED_BY_DIRECTORY.isdisjoint(files) or any(map(world_sizes.is_ranked, files))
    return grouping.checkpoints[0].path if len(grouping.checkpoints) == 1 and not by_directory else ""


def among_files(grouping: Grouping, names: Sequence[str], files: Mapping[str, File]) -> str:
    """The name to load of a step whose files, `names`, lie among those of other steps."""
    groups = [(name, group.checkpoint.path) for name, group in grouping.groups.items()]
    with_optimizer = {path for name, path in groups if optimizers.is_optimizer(name)}
    with_weights = {path for name, path in groups if not is_training_state(name)}
    preferences: list[Callable[[str], object]] = [
        lambda path: path in with_weights or not is_training_state(path),
        lambda path: not file_names.is_aide(path),
        lambda path: path in with_weights and path in with_optimizer,
        lambda path: grouping.model and path == grouping.model.checkpoint.path,
    ]
    paths = [checkpoint.path for checkpoint in grouping.checkpoints]
    for preferred in preferences:
        paths = list(filter(preferred, paths)) or paths
    # Two runs may have used one number, and then the later is meant. An export is named after its original.
    stems = {file_names.stem(path) for path in paths}
    originals = [
        path for path in paths if path in files and not any(map(path.startswith, stems - {file_names.stem(path)}))
    ]
    if len({file_names.stem(path) for path in originals}) > 1 and not any("rank" in path for path in paths):
        return max(originals, key=lambda path: files[path].mtime_ns).partition("/")[0]
    return paths[0].partition("/")[0] if paths else names[0]


def pointers_to(runs: Directory, path: Path) -> dict[str, bytes]:
    """The text of each pointer file that a loader reads to find the directory `path`. None for most writers."""
    directory, parent = find(runs, path), find(runs, path[:-1])
    if not (path and isinstance(directory, Directory) and isinstance(parent, Directory)):
        return {}
    name, names, needed = path[-1], directory.children.keys(), []
    has_tracker = pointers.MEGATRON.name in parent.children
    if world_sizes.is_deepspeeds(names):
        if not name.endswith(".pth"):  # mmengine loads these by their own path
            needed = [pointers.DEEPSPEED, *([pointers.MEGATRON] if has_tracker else [])]  # Megatron-DeepSpeed has both
    elif world_sizes.is_megatrons(name, names) or (has_tracker and world_sizes.MEGATRON_DIRECTORY.fullmatch(name)):
        needed = [pointers.MEGATRON]
    return {pointer.name: text for pointer in needed if (text := pointer.text([name]))}
