"""What each entry of a model's directory is taken for, and why the latest step is what it is."""

from dataclasses import dataclass

from ckptfs.catalog import lookup, resuming
from ckptfs.catalog.file_names import names_a_checkpoint, stem
from ckptfs.catalog.latest import choose
from ckptfs.catalog.scanning import Listing, Scan
from ckptfs.catalog.timeline import Timeline, progress
from ckptfs.errors import CannotResume, NotFound, UsageError
from ckptfs.operations.view import View


@dataclass(frozen=True)
class FileReading:
    name: str
    reading: str
    step: str | None = None
    series: str | None = None
    counters: tuple[int, ...] = ()


@dataclass(frozen=True)
class Explanation:
    files: list[FileReading]
    latest: str | None
    reason: str


def explain(view: View, text: str) -> Explanation:
    """`text` is a model, or a directory of runs/ that was meant to be one."""
    if not (path := lookup.readings(text)[0].path):
        raise UsageError("name a model; `ckptfs ls` lists them")
    scan, files = lookup.directory_at(view.models.top(view.runs), path), []
    try:
        timeline = view.models.timeline(view.runs, view.model(text))
    except NotFound:
        if not scan:
            raise
    else:
        scan = timeline.scan
        files = [each for listing in scan.steps.values() for each in _of_step(timeline, listing)]
    files += _others(scan, {each.name for each in files})
    try:
        step = view.models.latest_step(view.runs, text, tell=lambda _: None)
    except (CannotResume, NotFound) as error:
        return Explanation(files, None, str(error))
    return Explanation(files, step.name, choose(view.models.timeline(view.runs, step.model)).reason)


def _of_step(timeline: Timeline, listing: Listing) -> list[FileReading]:
    step, place, obstacle = timeline.step(listing), listing.places[0], timeline.obstacle(listing)
    if not place.counters:
        facts = ["has no counter in its name"]
    elif place.number is None:
        facts = ["is ordered by the time in its name"]
    else:
        others = ", ".join(str(each) for each in place.others)
        facts = [f"is named as {place.unit or 'number'} {place.number}" + (others and f" (with {others})")]
    if place.is_guess and place.number is not None and not timeline.counts_steps(place.series):
        facts[0] += ", which may not count steps"
    if recorded := progress(step):
        facts.append("records " + " and ".join(f"{unit} {value:.10g}" for unit, value in recorded.items()))
    facts += ["has an optimizer"] * step.has_optimizer + ([obstacle.reason] if obstacle else [])
    series = " + ".join(dict.fromkeys(each.series for each in listing.places)) if place.counters else None
    first, *rest = sorted(dict(listing.entries), key=lambda name: (not names_a_checkpoint(name), name))
    readings = {first: "; ".join(facts)} | dict.fromkeys(rest, f"goes with {first}")
    return [FileReading(name, reading, step.name, series, place.counters) for name, reading in readings.items()]


def _others(scan: Scan, known: set[str]) -> list[FileReading]:
    shared = {name for listing in scan.steps.values() for name, _ in listing.shared}
    unjudged = {path[0] for path in resuming.unjudged_files(scan)}

    def reading(name: str) -> str:
        if name in scan.temporary:
            return "has a writer's temporary name"
        if name in shared:
            return "is needed by the steps beside it"
        if name not in scan.below and (target := scan.aliases.get(name) or scan.aliases.get(stem(name))):
            return f"is a link to step {target}"
        if name in scan.below and scan.below[name].holds_checkpoint:
            return "is a model of its own, or holds some"
        return "is in no format that ckptfs knows, and may be a checkpoint" if name in unjudged else "is no checkpoint"

    return [FileReading(name, reading(name)) for name in sorted(set(scan.directory.children) - known)]
