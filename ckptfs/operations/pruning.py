"""Applies a retention policy to a store: a plan first, then one commit. And the pins that hold against it."""

import math
import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from ckptfs.catalog.members import follow
from ckptfs.catalog.models import Models
from ckptfs.catalog.step import Step
from ckptfs.operations.retention import Candidate, Policy, kept
from ckptfs.store.log.edits import Edit, Remove, SetAttributes, apply
from ckptfs.store.log.entries import Directory, Entry, File, Path, Symlink, pack_path, walk
from ckptfs.store.store import Store
from ckptfs.writing.conflicts import is_pinned
from ckptfs.writing.transaction import Transaction, commit

_BEST = re.compile(r"(?<![A-Za-z])(best|BEST)(?![a-z])|Best(?![a-z])")


@dataclass(frozen=True)
class Verdict:
    step: Step
    name: str  # relative to the model that was named: `100`, `version_0/100`
    reason: str  # why it is kept; empty if it goes


def carry_out(store: Store, models: Models, model: str, policy: Policy, nested: bool = False) -> list[Verdict]:
    """Remove the steps that `plan` does not keep, in one commit, and return the plan."""

    def build(transaction: Transaction) -> list[Verdict]:
        verdicts = plan(transaction.root, models, model, policy, nested)
        transaction.add(*_removals(verdict.step for verdict in verdicts if not verdict.reason))
        return verdicts

    return commit(store, build, scope=_directory(model))


def plan(runs: Directory, models: Models, model: str, policy: Policy, nested: bool = False) -> list[Verdict]:
    """A verdict on each step of `model`, and if `nested` of each model below it. None if there is no such model."""
    model, now = "/".join(filter(None, model.split("/"))), time.time()
    verdicts = []
    for name in models.names(runs):
        if name == model or (nested and name.startswith(model + "/")):
            steps = models.steps(runs, name)
            # Below the model that was named, bare numbers may be the jobs of a sweep.
            judged = [step for step in steps if name == model or step.listing.unit or step.number is None]
            reasons = dict.fromkeys({step.name for step in steps} - {step.name for step in judged}, "a bare number")
            reasons |= kept(list(_candidates(judged, policy)), policy, now)
            verdicts += [
                Verdict(step, f"{name}/{step.name}"[len(model) + 1 :], reasons.get(step.name, "")) for step in steps
            ]
    return _spare_linked(runs, verdicts)


def metric_problem(verdicts: Sequence[Verdict], policy: Policy) -> str:
    """Why `keep_best` has nothing to go by, if there are steps and that is so."""
    steps = [verdict.step for verdict in verdicts if policy.metric and verdict.step.complete]
    recorded = sorted({name for step in steps for name in _scores(step)})
    if not steps or policy.metric in recorded:
        return ""
    return f"no step records {policy.metric!r}; they record {', '.join(recorded[:20]) or 'no numbers'}"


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


def _directory(model: str) -> Path:
    return tuple(filter(None, model.split("/")))


def _scores(step: Step) -> dict[str, float]:
    return {name: value for name, value in step.numbers.items() if isinstance(value, int) or math.isfinite(value)}


def _candidates(steps: Sequence[Step], policy: Policy) -> Iterator[Candidate]:
    before = None
    for step in steps:
        has_lost_data = any(step.reader.contents.is_damaged(file.content) for file in step.files.values())
        complete = step.number is not None and step.complete and not has_lost_data
        partial = complete and before is not None and bool(before.kinds - step.kinds)
        score = _scores(step).get(policy.metric) if complete and policy.metric else None
        best = any(_BEST.search(name) for name, _ in step.listing.entries)
        saved, damaged = step.mtime_ns / 1e9, step.damaged or has_lost_data
        yield Candidate(step.name, step.number, saved, complete, partial, has_pin(step), score, best, damaged)
        before = step if complete else before


def _spare_linked(runs: Directory, verdicts: list[Verdict]) -> list[Verdict]:
    """Keeps each step without which a link that stays would break, such as `best -> step-100`."""
    while going := [verdict for verdict in verdicts if not verdict.reason]:
        after = _without(runs, (verdict.step for verdict in going))
        links = ((path, entry) for path, entry in walk(after) if isinstance(entry, Symlink))
        meant = ((link, path) for link, entry in links for path in _meanings(link, entry))
        broken = [(link, path) for link, path in meant if follow(runs, path) and not follow(after, path)]
        spared = {
            verdict.name: f"runs/{'/'.join(link)} links to it"
            for link, path in broken
            for verdict in going
            if not follow(_without(runs, [verdict.step]), path)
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


def _removals(steps: Iterable[Step]) -> list[Edit]:
    return [Remove(pack_path(path), time.time_ns()) for step in steps for path in step.paths]


def _without(runs: Directory, steps: Iterable[Step]) -> Directory:
    for edit in _removals(steps):
        runs = apply(runs, edit)
    return runs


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
