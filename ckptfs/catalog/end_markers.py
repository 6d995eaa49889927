"""The files that training libraries write last, which tell that a step is complete."""

import posixpath
import re
from collections.abc import Collection, Mapping
from typing import Any

from ckptfs.adapters.layout import Member
from ckptfs.adapters.metadata import BEST, base_names, left_out, read_json, with_counters
from ckptfs.catalog import file_names
from ckptfs.catalog.pointers import Pointer
from ckptfs.catalog.scanning import DIRECTORY_MARKERS, TRAINER_ARGUMENTS, TRAINER_STATE, Listing
from ckptfs.catalog.world_sizes import Census
from ckptfs.errors import FormatError
from ckptfs.store.log.entries import Directory, File, find

API_METADATA = "ckptfs-metadata.json"
_MARKERS = frozenset({TRAINER_STATE, API_METADATA, ".metadata", *DIRECTORY_MARKERS})
_UNFINISHED = "-unfinished"
_NEMO_RANK = re.compile(r"mp_rank_[0-9]+|tp_rank_[0-9]+_pp_rank_[0-9]+")
_NUMBER = re.compile(r"(?i)[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?")


def trainer_state(members: Mapping[str, Member], expected: bool) -> tuple[dict[str, Any], list[str], dict[str, str]]:
    """What a Trainer recorded of a step, why the step is incomplete, and by file what was left out."""
    places = {posixpath.dirname(name) for name in members if name.endswith((TRAINER_STATE, TRAINER_ARGUMENTS))}
    metadata, incomplete, problems = {}, [], {}
    for place in sorted(places) or ([""] if expected else []):
        name = posixpath.join(place, TRAINER_STATE)
        try:
            if name not in members:
                raise FormatError("is missing")
            state = read_json(members[name])
            if not isinstance(state, dict):
                raise FormatError("is not a JSON object")
            progress, texts = _progress(state)
            metadata.update(progress)
            if texts:
                problems[name] = left_out([(key, "it is a number written as text") for key in texts])
        except FormatError as error:
            incomplete.append(f"{name} {error}")
    return metadata, incomplete, problems


def has_marker(names: Collection[str]) -> bool:
    """Whether a step with these files has a marker at its top, which vouches for all of it."""
    return any(name in names for name in _MARKERS)


def is_unfinished_marker(name: str) -> bool:
    return name.endswith(_UNFINISHED)


def unfinished(runs: Directory, listing: Listing) -> list[str]:
    """Why a step is incomplete, going by the empty file that NeMo keeps beside it while it saves."""
    place = listing.directory
    place = place[:-1] if place and _NEMO_RANK.fullmatch(place[-1]) else place
    stems = {name.removesuffix(".nemo").removesuffix(".ckpt").removesuffix("-EMA") for name, _ in listing.entries}
    markers = (stem + _UNFINISHED for stem in sorted(stems))
    return [
        f"the file {name} marks it as unfinished" for name in markers if isinstance(find(runs, (*place, name)), File)
    ]


def behind_pointer(census: Census, number: int | None, pointer: Pointer, tag: str | None) -> list[str]:
    """Why a step that its own files do not prove whole is incomplete, given what its writer's pointer file names."""
    named = file_names.numbered(tag, directory=True) if tag else None
    lead = named.number - number if named and number is not None else 0
    if census.no_optimizer:
        return [] if lead > 0 else [census.no_optimizer]
    if number is None:
        return []
    if tag is None:
        return [f"the file {pointer.name}, which is written last, is missing"] if census.needs_pointer else []
    return [] if tag and lead >= 0 else [f"the file {pointer.name}, which is written last, does not name this step yet"]


def _progress(state: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Also gives the names of the numbers that are written as text."""
    step, history = state.get("global_step"), state.get("log_history")
    # What was logged at an earlier step says nothing of these weights.
    logged = {
        key: value
        for record in (history if isinstance(history, list) else ())
        if isinstance(record, dict) and (record.get("step") == step or str(record.get("step")) == str(step))
        for key, value in record.items()
        if key not in ("step", "epoch") and value is not None
    }
    metrics = {key: value for key, value in logged.items() if isinstance(value, int | float)}
    epoch = state.get("epoch")  # a fraction, unlike other writers'
    progress = {
        "epoch": epoch if isinstance(epoch, int | float) else None,
        "metrics": metrics or None,
        BEST: base_names([state.get("best_model_checkpoint")]) or None,
    }
    texts = [
        key for key, value in {"epoch": epoch, **logged}.items() if type(value) is str and _NUMBER.fullmatch(value)
    ]
    return with_counters({"step": step}) | {key: value for key, value in progress.items() if value is not None}, texts
