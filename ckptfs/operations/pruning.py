"""Applies a retention policy to a store: a plan first, then one commit. And the pins that hold against it."""

import functools
import math
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ckptfs.catalog.latest import choose
from ckptfs.catalog.members import follow
from ckptfs.catalog.models import Models
from ckptfs.catalog.scanning import Listing
from ckptfs.catalog.series import NO_PATTERN, loosened, suggested_pattern
from ckptfs.catalog.step import Step
from ckptfs.catalog.timeline import Timeline, progress
from ckptfs.operations.retention import Candidate, Policy, kept
from ckptfs.store.log.edits import Remove, SetAttributes, apply
from ckptfs.store.log.entries import Directory, Entry, File, Path, Symlink, pack_path, walk
from ckptfs.store.log.settings import STEPS
from ckptfs.store.store import Store
from ckptfs.writing.conflicts import is_pinned
from ckptfs.writing.transaction import Transaction, commit

IN_DOUBT = "its name may not count steps"
SET_ASIDE = ".rewound-"  # with a number, after the name of the model that was rewound


@dataclass(frozen=True)
class Verdict:
    step: Step
    name: str  # relative to the model that was named: `100`, `version_0/100`
    reason: str  # why it is kept; empty if it goes


def carry_out(store: Store, models: Models, model: str, policy: Policy, nested: bool = False) -> list[Verdict]:
    """Remove the steps that `plan` does not keep, in one commit, and return the plan."""

    def build(transaction: Transaction) -> list[Verdict]:
        verdicts = plan(transaction.root, models, model, policy, nested)
        transaction.remove(*(path for verdict in verdicts if not verdict.reason for path in verdict.step.paths))
        return verdicts

    return commit(store, build, scope=_directory(model))


def plan(runs: Directory, models: Models, model: str, policy: Policy, nested: bool = False) -> list[Verdict]:
    """A verdict on each step of `model`, and if `nested` of each model below it. None if there is no such model."""
    model, now = "/".join(filter(None, model.split("/"))), time.time()
    verdicts = []
    for name in models.names(runs):
        if name == model or (nested and name.startswith(model + "/")):
            timeline = models.timeline(runs, name)
            doubts = _doubts(timeline, is_named=name == model)
            reasons = kept(list(_candidates(timeline, policy, doubts)), policy, now)
            aside = (step for step, listing in timeline.scan.steps.items() if _is_set_aside(listing, below=model))
            reasons = {**reasons, **dict.fromkeys(aside, "set aside by a rewind")}
            verdicts += [
                Verdict(timeline.step(listing), f"{name}/{step}"[len(model) + 1 :], reasons.get(step, ""))
                for step, listing in timeline.scan.steps.items()
            ]
    return _spare_linked(runs, verdicts)


def metric_problem(verdicts: Sequence[Verdict], policy: Policy) -> str:
    """Why `keep_best` has nothing to go by, if there are steps and that is so."""
    steps = [verdict.step for verdict in verdicts if policy.metric and verdict.step.complete]
    recorded = sorted({name for step in steps for name in _scores(step)})
    if not steps or policy.metric in recorded:
        return ""
    return f"no step records {policy.metric!r}; they record {', '.join(recorded[:20]) or 'no numbers'}"


def idle_rules(verdicts: Sequence[Verdict], policy: Policy) -> list[str]:
    """Why the rules pass some steps by, or find none at all, with the line that would mend it."""
    if policy.keeps_everything:
        return []
    doubted, families = defaultdict[str, list[str]](list), defaultdict[tuple[str, str], list[str]](list)
    for verdict in verdicts:
        places = [place for place in verdict.step.listing.places if place.counters]
        if verdict.reason == IN_DOUBT and len(verdicts) > 1:
            doubted[verdict.step.model] += (place.series for place in places)
        elif places:
            families[verdict.step.model, loosened(places[0].series)].append(places[0].series)
    problems = [
        (model, f"names like {series[0]!r} may not count steps, and stay. If they do", series)
        for model, series in doubted.items()
    ]
    problems += [
        (model, f"each name like {family!r} is a series by itself, and stays. If they are one", [family])
        for (model, family), series in families.items()
        if len(set(series)) == len(series) > 2
    ]
    notes = []
    for model, problem, series in problems:
        contents = verdicts[0].step.reader.contents
        patterns = dict.fromkeys(filter(None, [contents.step_patterns().get(model), *map(suggested_pattern, series)]))
        patterns.pop(NO_PATTERN, None)
        notes.append(f"{problem}: {contents.command('config', STEPS + model, '|'.join(patterns))}")
    if not notes and verdicts and not any(verdict.step.listing.counters for verdict in verdicts):
        step = verdicts[0].step
        line = step.reader.contents.command("config", STEPS + step.model, "NAME-{step}.SUFFIX")
        notes.append(f"the rules apply to no step, since no name has a counter. If they have, give a pattern: {line}")
    return notes


def has_pin(step: Step) -> bool:
    return any(is_pinned(entry) for _, entry in _own(step))


def set_pin(store: Store, models: Models, model: str, step: str | int, pinned: bool) -> Step:
    """Pin or unpin a step's files, with those that it shares or links to. Gives the step as it was."""

    def build(transaction: Transaction) -> Step:
        chosen = models.step(transaction.root, model, step)
        files = _needed(chosen)
        if not pinned:
            own = dict(_own(chosen))
            near = models.names(transaction.root) if chosen.collected.links else [model]
            steps = (each for name in near for each in models.steps(transaction.root, name))
            others = (each for each in steps if each.paths != chosen.paths and has_pin(each))
            held = {path for other in others for path in _needed(other) if path not in own}
            files = {path: file for path, file in files.items() if path not in held}
        changed = (path for path, file in files.items() if file.pinned != pinned)
        transaction.add(*(SetAttributes(pack_path(path), time.time_ns(), pinned=pinned) for path in changed))
        return chosen

    return commit(store, build, scope=_directory(model))


def without(runs: Directory, paths: Iterable[Path]) -> Directory:
    """The tree as it would be with `paths` removed."""
    for path in paths:
        runs = apply(runs, Remove(pack_path(path), time.time_ns()))
    return runs


def _directory(model: str) -> Path:
    return tuple(filter(None, model.split("/")))


def _is_set_aside(listing: Listing, below: str) -> bool:
    """By its path, since a pattern may take the whole directory that was set aside for one step."""
    names = (*listing.directory, listing.entries[0][0])[len(_directory(below)) :]
    return any(SET_ASIDE in name and name.rpartition(SET_ASIDE)[2].isdigit() for name in names)


def _scores(step: Step) -> dict[str, float]:
    return {name: value for name, value in step.numbers.items() if isinstance(value, int) or math.isfinite(value)}


def _doubts(timeline: Timeline, is_named: bool) -> dict[Listing, str]:
    """The steps whose numbers may count something else, such as the members of an ensemble or the jobs of a sweep."""
    doubts = {}
    counts_steps = functools.cache(timeline.counts_steps)
    for listing in timeline.scan.steps.values():
        place = listing.places[0]
        if place.is_guess:
            if not (place.number is not None and counts_steps(place.series) and progress(timeline.step(listing))):
                doubts[listing] = IN_DOUBT
        elif (
            len(members := timeline.series[place.series]) > 1
            and members[0].number == members[-1].number
            and place.unit == "epoch"
        ):
            doubts[listing] = "its epoch never changes"  # epoch50_batch16 and epoch50_batch32 may be a sweep
        elif place.number is not None and not place.unit and not is_named:
            doubts[listing] = "a bare number"
    return doubts


def _candidates(timeline: Timeline, policy: Policy, doubts: Mapping[Listing, str]) -> Iterator[Candidate]:
    latest = choose(timeline).step
    heads = [timeline.step(members[-1]) for members in timeline.series.values() if members[-1].counters]
    # An older state names what was best then. `last.ckpt` has no counter, and is the latest if it is the newest.
    best = {name for step in filter(None, [latest, *heads]) if step.complete for name in step.named_best}
    for listing in timeline.scan.steps.values():
        step, obstacle = timeline.step(listing), timeline.obstacle(listing)
        kind = obstacle.kind if obstacle else ""
        complete = bool(listing.counters) and kind not in ("incomplete", "damaged")
        is_best = any(name in best for name, _ in listing.entries)
        yield Candidate(
            name=step.name,
            number=listing.counters[0] if step.number is None and listing.counters else step.number,
            time=step.mtime_ns / 1e9,
            complete=complete,
            partial=kind in ("lacking", "mixed"),
            pinned=has_pin(step),
            score=_scores(step).get(policy.metric) if complete and policy.metric and kind != "diverged" else None,
            damaged=kind == "damaged" or step.damaged,
            diverged=kind == "diverged",
            places=tuple({place.series: place.counters for place in listing.places}.items()),
            needed="the latest" if step is latest else "its trainer's best" if is_best else doubts.get(listing, ""),
        )


def _spare_linked(runs: Directory, verdicts: list[Verdict]) -> list[Verdict]:
    """Keeps each step without which a link that stays would break, such as `best -> step-100`."""
    while going := [verdict for verdict in verdicts if not verdict.reason]:
        after = without(runs, (path for verdict in going for path in verdict.step.paths))
        links = ((path, entry) for path, entry in walk(after) if isinstance(entry, Symlink))
        meant = ((link, path) for link, entry in links for path in _meanings(link, entry))
        broken = [(link, path) for link, path in meant if follow(runs, path) and not follow(after, path)]
        spared = {
            verdict.name: f"runs/{'/'.join(link)} links to it"
            for link, path in broken
            for verdict in going
            if not follow(without(runs, verdict.step.paths), path)
        }
        if not spared:
            break
        verdicts = [replace(verdict, reason=spared.get(verdict.name, verdict.reason)) for verdict in verdicts]
    return verdicts


def _meanings(path: Path, link: Symlink) -> list[Path]:
    """Where an absolute link's writer had runs/ or its synced directory is not known, so any end of it may count."""
    if not link.target.startswith(b"/"):
        return [path]
    names = os.fsdecode(link.target).split("/")
    return [(*path[:depth], *names[start:]) for depth in range(len(path)) for start in range(len(names))]


def _own(step: Step) -> Iterator[tuple[Path, Entry]]:
    if step.home:
        yield from ((step.path_of(name), file) for name, file in step.files.items())
        return
    for name, entry in step.listing.entries:
        yield from walk(entry, (*step.listing.directory, name))


def _needed(step: Step) -> dict[Path, File]:
    entries = [*_own(step), *(((*step.listing.directory, name), entry) for name, entry in step.listing.shared)]
    if step.collected.links:
        targets = set(map(id, step.files.values()))
        entries += [(path, entry) for path, entry in walk(step.runs) if id(entry) in targets]
    return {path: entry for path, entry in entries if isinstance(entry, File)}
