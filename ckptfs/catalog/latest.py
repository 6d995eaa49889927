"""Chooses a model's latest step."""

from ckptfs.catalog.groups import is_training_state
from ckptfs.catalog.scanning import Listing, Scan
from ckptfs.catalog.step import Reader, Step
from ckptfs.store.log.entries import Directory


def latest_step(reader: Reader, runs: Directory, model: str, scan: Scan) -> Step | None:
    """The highest complete step."""
    if scan in reader.latest:
        listing = reader.latest[scan]
        return Step(reader, runs, model, listing) if listing else None
    best, lasting = None, True
    for listing in _candidates(scan):
        if best and listing.number is not None:
            continue
        step = Step(reader, runs, model, listing)
        if step.complete and (best is None or _is_later(step, best)):
            best = step
        lasting = lasting and not (step.damaged or step.collected.links or (best and best.damaged))
    if lasting:
        reader.latest[scan] = best.listing if best else None
    return best


def _candidates(scan: Scan) -> list[Listing]:
    """The numbered steps from the top down, then those that may record a number."""
    numbered = [listing for listing in scan.steps.values() if listing.number is not None]
    named = [listing for listing in scan.steps.values() if listing.number is None]
    # An optimizer.pt beside model.pt is saved later, and is not what a job resumes from.
    weights = [listing for listing in named if not is_training_state(listing.name)]
    return numbered[::-1] + weights or named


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
    metadata = {} if all(name.endswith(".npy") for name in step.files) else step.metadata
    return {unit: metadata[unit] for unit in ("step", "epoch") if type(metadata.get(unit)) in (int, float)}
