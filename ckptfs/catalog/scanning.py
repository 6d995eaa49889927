"""Finds the models and steps in a tree of runs/. It goes by names and formats alone, and so reads nothing."""

import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from ckptfs.adapters.layout import MAX_NESTING
from ckptfs.catalog import file_names
from ckptfs.catalog.groups import INDEX, LAYER_SUFFIXES, LAYERS, SOURCE
from ckptfs.catalog.listings import NOTHING, Listing, Scan
from ckptfs.catalog.saves import LATEST, POINTERS, TRAINER_ARGUMENTS, is_checkpoint_file
from ckptfs.catalog.sorting import CONFIGURATIONS, TOP_MODEL, TRAINER_STATE, TRAINER_STEP, as_model
from ckptfs.store.log.entries import Directory, Entry, Path

__all__ = [
    "CONFIGURATIONS", "DIRECTORY_MARKERS", "LATEST", "POINTERS", "TOP_MODEL", "TRAINER_ARGUMENTS", "TRAINER_STATE",
    "Listing", "Scan", "all_models", "scan",
]  # fmt: skip

# Files that make their directory one checkpoint: SavedModel, Orbax.
DIRECTORY_MARKERS = frozenset({"saved_model.pb", "_CHECKPOINT_METADATA"})

_DEEPSPEED_FILES = ("mp_rank_00_model_states.pt", "mp_rank_00_optim_states.pt")
_LAYER_NAME = re.compile(r".*\.(weight|bias)\.(npy|safetensors)", re.DOTALL)
_SMALL = 16  # a directory with fewer entries is quick to scan again, and there may be very many of them


def scan(runs: Directory, previous: Scan | None = None, patterns: Mapping[str, str] = NOTHING) -> Scan:
    """The top of models/. Only the directories that changed since `previous` are looked at.

    `patterns` has the step patterns that are set for the store, by model.
    """
    top = _scan(runs, (), previous if previous and dict(previous.patterns) == dict(patterns) else None, patterns)
    if top is previous:
        return top
    own = {TOP_MODEL: Scan(runs, steps=top.steps, aliases=top.aliases)} if top.steps else {}
    return replace(top, models={**own, **top.models}, patterns=patterns)


def all_models(top: Scan, name: str = "") -> Iterator[tuple[str, Scan]]:
    """Every model that has steps, with its path in models/."""
    for child, model in top.models.items():
        path = posixpath.join(name, child)
        if model.steps:
            yield path, model
        yield from all_models(model, path)


def _scan(directory: Directory, path: Path, previous: Scan | None, patterns: Mapping[str, str]) -> Scan:
    if previous and previous.directory is directory:
        return previous
    pattern, children = patterns.get("/".join(path) or TOP_MODEL, ""), directory.children
    changed = directory.changed_since(previous.directory) if previous else list(children)
    bare = _bare(directory, path, previous, changed, patterns)
    traits = _recount(bare, path, pattern, previous, changed)
    found = _judge(replace(bare, traits=traits, by_trainer=bool(traits["trainer"])), path, pattern, previous, changed)
    return replace(found, traits=None, sorting=None) if len(children) < _SMALL else found


def _bare(
    directory: Directory, path: Path, previous: Scan | None, changed: Collection[str], patterns: Mapping[str, str]
) -> Scan:
    """A scan that has only the subdirectories and the temporary names."""
    below, temporary = (previous.below, {*previous.temporary}) if previous else (NOTHING, set())
    inner = {}
    for name in changed:
        entry = directory.children.get(name)
        if file_names.is_temporary(name):
            (temporary.discard if entry is None else temporary.add)(name)
        elif isinstance(entry, Directory) and len(path) < MAX_NESTING:
            inner[name] = _scan(entry, (*path, name), below.get(name), patterns)
        elif name in below:
            below = below.remove(name)
    return Scan(directory, below.update(inner) if inner else below, tuple(temporary))


def _recount(bare: Scan, path: Path, pattern: str, previous: Scan | None, changed: Collection[str]) -> Counter[str]:
    """How many of the entries have each trait."""

    def of_entries(scan: Scan, names: Collection[str]) -> Iterator[str]:
        children, temporary = scan.directory.children, set(scan.temporary)
        for name in names:
            if (entry := children.get(name)) is not None and name not in temporary:
                yield from _traits(name, entry, scan.below.get(name), path, pattern)

    if not previous or previous.traits is None:
        return Counter(of_entries(bare, list(bare.directory.children)))
    traits = Counter(previous.traits)
    traits.update(of_entries(bare, changed))
    traits.subtract(of_entries(previous, changed))
    return traits


def _traits(name: str, entry: Entry, inner: Scan | None, path: Path, pattern: str) -> Iterator[str]:
    """What an entry says of its directory."""
    if inner:
        if inner.holds_checkpoint:
            yield "checkpoint below"
        if inner.holds_worded_step:
            yield "worded step below"
        if TRAINER_STEP.fullmatch(name) and any(
            each in inner.directory.children for each in (TRAINER_STATE, TRAINER_ARGUMENTS)
        ):
            yield "trainer"
        if len(path) > 1 and path[-1] == "release" and name.startswith("mp_rank_"):  # Megatron
            yield "piece"
    elif is_checkpoint_file(name, entry, pattern):
        yield "file"
        # These writers save whole directories: torch.distributed.checkpoint, SOK, and DeepSpeed with a tag like "best".
        if name == ".metadata" or name.endswith((".distcp", "-key", *(_DEEPSPEED_FILES if len(path) > 1 else ()))):
            yield "piece"
        if len(path) > 1 and name.endswith(LAYER_SUFFIXES):
            yield "array"
            if _LAYER_NAME.fullmatch(name) or (name.endswith(".npy") and not file_names.numbered(name)):
                yield "layer"


def _judge(bare: Scan, path: Path, pattern: str, previous: Scan | None, changed: Collection[str]) -> Scan:
    """Decide whether a directory is a model, one checkpoint, or neither."""
    assert bare.traits is not None
    traits, children, below = bare.traits, bare.directory.children, bare.below
    files, marked = traits["file"], any(name in children for name in DIRECTORY_MARKERS)
    if not (files or marked or pattern or traits["checkpoint below"]):
        return bare
    layers = 0 < files == traits["array"] and (path[-1] == LAYERS or (files > 1 and 2 * traits["layer"] > files))
    # The files of layers are not steps themselves, unless other checkpoints keep their directory from being one.
    copied_step = len(path) > 1 and INDEX in children and SOURCE in below
    if copied_step or (layers and not traits["checkpoint below"]):
        return replace(bare, holds_checkpoint=True, is_checkpoint=True)
    model = as_model(bare, path, pattern, previous, changed)
    is_worded = bool(model.steps.worded or traits["worded step below"])
    is_checkpoint = not (is_worded or model.steps.counted) and (
        marked
        or layers
        or bool(traits["piece"])
        or (len(path) > 1 and LAYERS in below and below[LAYERS].is_checkpoint)
        or (LATEST in children and bool(path) and path[-1].endswith(".ckpt"))  # Lightning with DeepSpeed
    )
    return replace(model, holds_checkpoint=True, holds_worded_step=is_worded, is_checkpoint=is_checkpoint)
