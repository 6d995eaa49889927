"""Whether every rank of DeepSpeed, Megatron or verl has saved its files, by the world size that the step records."""

import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from ckptfs.adapters.layout import Member
from ckptfs.adapters.torch.parallelism import MODEL_RANKS, ZERO_RANKS
from ckptfs.catalog import pointers
from ckptfs.catalog.scanning import TRAINER_STATE

MEGATRON_DIRECTORY = re.compile(r"iter_[0-9]{7,}|release")
_COMMON, _SHARDING = "common.pt", "metadata.json"  # the first and the last file of Megatron's distributed formats
_DEEPSPEED = re.compile(
    r"(?P<prefix>(bf16_)?zero_pp_rank_(?P<data>[0-9]+)_|)mp_rank_(?P<part>[0-9]+)_(?P<kind>model|optim)_states\.pt"
)
_MEGATRON = re.compile(r"(?:(?P<directory>.+)/)?mp_rank_[0-9_]+/model_(optim_)?rng\.pt", re.DOTALL)
_VERL = re.compile(r"(?P<kind>model|optim|extra_state)_world_size_(?P<world>[0-9]+)_rank_(?P<rank>[0-9]+)\.pt")
_VERL_CONFIG, _VERL_DATA = "fsdp_config.json", "data.pt"  # the last file of a role, such as actor/, and of a step
_LISTED = 3


@dataclass(frozen=True)
class Census:
    """What the ranks' files say of a step."""

    missing: tuple[str, ...] = ()  # why it is incomplete
    is_whole: bool = False  # all that its world size calls for is there, whatever a pointer file says
    covers_step: bool = False  # and the step has no other parts, which may be yet to come
    pointer: pointers.Pointer | None = None  # its writer's, which decides where the files cannot
    needs_pointer: bool = False  # so a step with none beside it is incomplete
    # No rank's ZeRO state is there. People delete it from old steps, so this is a fault only in the newest.
    no_optimizer: str = ""


def take(members: Mapping[str, Member], is_iteration: bool) -> Census:
    """The census of a step, whose directory may be named as Megatron's. It reads only a few files' indexes."""
    folders: dict[str, dict[str, Member]] = defaultdict(dict)
    megatron: dict[str, list[Member]] = defaultdict(list)
    for name, member in members.items():
        folder, base = posixpath.split(name)
        folders[folder][base] = member
        if ranked := _MEGATRON.fullmatch(name):
            megatron[ranked["directory"] or ""].append(member)
    found = {folder: _megatron_ranks(ranks) for folder, ranks in megatron.items()}
    roles = {}
    for folder, files in folders.items():
        is_named = posixpath.basename(folder) == "weights" if folder else is_iteration
        if census := _deepspeed(files) or _megatron_shards(files, is_named, members):
            found[folder] = census
        elif census := _verl(files):
            found[folder] = roles[folder] = census
    missing = [posixpath.join(folder, reason) for folder, census in found.items() for reason in census.missing]
    for folder, census in found.items():
        ends = (posixpath.join(posixpath.dirname(folder), name) for name in (TRAINER_STATE, pointers.DEEPSPEED.name))
        if folder and census.no_optimizer and not any(name in members for name in ends):
            missing.append(posixpath.join(folder, census.no_optimizer))
    whole = found.get("", Census())
    if roles and "" not in found:
        has_ended = _VERL_DATA in members
        is_whole = has_ended or all(role.is_whole for role in roles.values())
        whole = Census((), is_whole, has_ended, pointers.MEGATRON, any(role.needs_pointer for role in roles.values()))
    return replace(whole, missing=tuple(missing))


def is_ranked(name: str) -> bool:
    """Whether a file is only a part of a step of DeepSpeed, Megatron or verl, whose loaders take a directory."""
    return "mp_rank_" in name or bool(_VERL.search(name))


def may_be_piece(name: str) -> bool:
    return is_ranked(name) or posixpath.basename(name) == _COMMON


def is_deepspeeds(names: Iterable[str]) -> bool:
    """Whether a directory with these names in it is one of DeepSpeed's tags."""
    return any(map(_DEEPSPEED.fullmatch, names))


def is_megatrons(directory: str, names: Collection[str]) -> bool:
    is_own = _COMMON in names or _SHARDING in names or any(name.startswith("mp_rank_") for name in names)
    return is_own and bool(MEGATRON_DIRECTORY.fullmatch(directory))


def _deepspeed(files: Mapping[str, Member]) -> Census | None:
    kinds: dict[str, list[re.Match[str]]] = {"model": [], "optim": []}
    for match in filter(None, map(_DEEPSPEED.fullmatch, files)):
        kinds[match["kind"]].append(match)
    unknown = Census(pointer=pointers.DEEPSPEED, needs_pointer=True)
    if not (models := kinds["model"]):
        return replace(unknown, missing=("mp_rank_00_model_states.pt is missing",)) if kinds["optim"] else None
    recorded = files[models[0][0]].layout().metadata
    # An index from before these counts were kept has only DeepSpeed's own numbers, which do not tell of ZeRO.
    parts = recorded.get(MODEL_RANKS, recorded.get("mp_world_size"))
    ranks = recorded.get(ZERO_RANKS)
    if optimizers := kinds["optim"]:
        # With MiCS, fewer ranks save than the world has.
        ranks = files[optimizers[0][0]].layout().metadata.get(ZERO_RANKS) or recorded.get("dp_world_size")
    if type(parts) is not int or type(ranks) is not int:
        return unknown
    missing = _absent(models, parts, ranks) + (_absent(optimizers, parts, ranks) if optimizers else [])
    if missing:
        return replace(unknown, missing=tuple(missing[:_LISTED]))
    if ranks and not optimizers:
        return replace(unknown, no_optimizer="zero_pp_rank_0_mp_rank_00_optim_states.pt is missing")
    if not ranks and any("expert_" in name for name in files):  # their ranks write no file that is counted here
        return unknown
    return replace(unknown, is_whole=True, covers_step=True)


def _absent(present: list[re.Match[str]], parts: int, ranks: int) -> list[str]:
    """The first few of DeepSpeed's files of one kind that are missing."""
    first = present[0]
    # Sequence-parallel ranks number their files as parts of the model, though it has only one.
    held = {(int(each["data"] or 0), int(each["part"]) if parts > 1 else 0) for each in present}
    wanted = ((rank, part) for rank in range(max(ranks, 1) if first["prefix"] else 1) for part in range(parts or 1))
    prefix = re.sub(r"[0-9]+_$", "{}_", first["prefix"])
    return [
        f"{prefix.format(rank)}mp_rank_{part:02d}_{first['kind']}_states.pt is missing"
        for rank, part in itertools.islice(itertools.filterfalse(held.__contains__, wanted), _LISTED)
    ]


def _megatron_ranks(ranks: list[Member]) -> Census:
    """The `torch` format: a directory for each part of the model."""
    wanted = ranks[0].layout().metadata.get(MODEL_RANKS)
    if type(wanted) is not int:
        return Census(pointer=pointers.MEGATRON)
    if len(ranks) < wanted:
        return Census((f"mp_rank_* has the files of only {len(ranks):,} of {wanted:,} ranks",))
    return Census((), True, True, pointers.MEGATRON)


def _megatron_shards(files: Mapping[str, Member], is_named: bool, step: Collection[str]) -> Census | None:
    """The `torch_dist` and `zarr` formats. NeMo keeps them in `weights/`."""
    has_shards = ".metadata" in files or any(name.endswith(".distcp") for name in files)
    if _COMMON in files and (has_shards or is_named):
        if _SHARDING not in files or not files[_SHARDING].size:
            return Census((f"{_SHARDING}, which is written last, is {'empty' if _SHARDING in files else 'missing'}",))
        if len(step) == 2:
            return Census((".metadata is missing",))
    elif not (has_shards and is_named and _SHARDING in files and files[_SHARDING].size):  # newer, with no common.pt
        return None
    return Census((), True, True, pointers.MEGATRON)


def _verl(files: Mapping[str, Member]) -> Census | None:
    worlds: dict[int, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    for match in filter(None, map(_VERL.fullmatch, files)):
        worlds[int(match["world"])][match["kind"]].add(int(match["rank"]))
    found = []
    for world, kinds in worlds.items():
        absent = (
            f"{kind}_world_size_{world}_rank_{rank}.pt is missing"
            for kind, held in kinds.items()
            for rank in range(world)
            if rank not in held
        )
        missing = tuple(itertools.islice(absent, _LISTED))
        is_whole = not missing and (_VERL_CONFIG in files or len(kinds) == 3)
        found.append(
            Census(missing, is_whole, is_whole, pointers.MEGATRON, needs_pointer=not is_whole and "optim" not in kinds)
        )
    # A save with another world size leaves the files of the one before, and the loader takes those of its own.
    return max(found, key=lambda census: (not census.missing, census.is_whole), default=None)
