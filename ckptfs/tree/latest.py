"""Chooses a model's latest step."""

from ckptfs.store.entries import Directory
from ckptfs.tree.catalog import Scan
from ckptfs.tree.groups import is_training_state
from ckptfs.tree.step import Reader, Step


def latest_step(reader: Reader, runs: Directory, model: str, scan: Scan) -> Step | None:
    """The highest complete step. Numbered steps are read from the top down, and only until one is complete."""
    best, named = None, []
    for listing in reversed(list(scan.steps.values())):
        if listing.number is None:
            named.append(listing)
        elif (step := Step(reader, runs, model, listing)).complete:
            best = step
            break
    # An optimizer.pt beside model.pt is saved later, and is not what a job resumes from.
    weights = [listing for listing in named if not is_training_state(listing.name)]
    for listing in weights if weights or best else named:
        step = Step(reader, runs, model, listing)
        if step.complete and (best is None or _is_later(step, best)):
            best = step
    return best


def _is_later(named: Step, other: Step) -> bool:
    if other.number is None:
        return _rank(named) > _rank(other)
    if not (mine := _progress(named)):
        return False
    # A name and a file may count from different starts, so what the two files record comes first.
    theirs = {other.listing.unit or "step": other.number, **_progress(other)}
    shared = [unit for unit in ("step", "epoch") if unit in mine and unit in theirs]
    return bool(shared) and mine[shared[0]] > theirs[shared[0]]


def _rank(step: Step) -> tuple[float, float, int, str]:
    progress = _progress(step)
    return progress.get("step", -1), progress.get("epoch", -1), step.mtime_ns, step.name


def _progress(step: Step) -> dict[str, float]:
    metadata = step.metadata
    return {unit: metadata[unit] for unit in ("step", "epoch") if type(metadata.get(unit)) in (int, float)}
