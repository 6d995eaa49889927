"""Removes a step or a whole model, so that `restore` can bring it back."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import chain

from ckptfs.catalog import lookup
from ckptfs.catalog.latest import choose
from ckptfs.catalog.lookup import shown
from ckptfs.catalog.members import follow
from ckptfs.catalog.models import Models
from ckptfs.catalog.step import Step
from ckptfs.errors import NotFound, UsageError
from ckptfs.operations.rollback import links
from ckptfs.operations.rollback.pointer_files import pointer_files
from ckptfs.store.log.entries import Directory, Path, find, walk
from ckptfs.store.store import Store
from ckptfs.writing.conflicts import is_pinned
from ckptfs.writing.transaction import Transaction, commit


@dataclass(frozen=True)
class Removed:
    """What a removal did."""

    steps: list[str]  # each as MODEL/STEP
    paths: list[Path]
    pointers: list[Path]  # the pointer files that named a removed step
    before: int  # the store's time just before, in milliseconds, for `restore`


def remove_step(store: Store, models: Models, model: str, step: str | int) -> Removed:
    def build(transaction: Transaction) -> Removed:
        return _remove_steps(store, transaction, models, [models.step(transaction.root, model, step)])

    return commit(store, build, scope=tuple(model.split("/")))


def remove_model(store: Store, models: Models, model: str) -> Removed:
    """Remove a model's directory with all that is in it, other models too."""

    def build(transaction: Transaction) -> Removed:
        runs = transaction.root
        names = [name for name in models.names(runs) if f"{name}/".startswith(f"{model}/")]
        steps = [step for name in names for step in models.steps(runs, name)]
        if not steps:
            raise NotFound(f"there is no model {model!r}")
        directory = steps[0].listing.directory[: model.count("/") + 1]
        if not directory or any(step.home for step in steps):  # it shares its directory with others
            return _remove_steps(store, transaction, models, steps)
        _remove(transaction, models, [directory])
        return Removed(_labels(steps), [directory], [], _just_before(store, transaction))

    return commit(store, build, scope=tuple(model.split("/")))


def _remove_steps(store: Store, transaction: Transaction, models: Models, steps: list[Step]) -> Removed:
    runs, model, directory = transaction.root, steps[0].model, steps[0].listing.directory
    timeline = models.timeline(runs, model)
    stale = [each for each in pointer_files(timeline, directory) if any(map(each.names, steps))]
    paths = {path for step in steps for path in step.paths}
    counted = (timeline.step(listing) for listing in timeline.scan.steps.values() if listing.counters)
    paths |= links.aliases(runs, directory, paths) - {path for step in counted for path in step.paths}
    _remove(transaction, models, paths)
    successors = _successors(models, transaction.root, model) if stale else []
    for pointer in stale:
        if not any(pointer.write(transaction, step, directory) for step in successors):
            transaction.remove(pointer.path)
    pointers = [pointer.path for pointer in stale]
    return Removed(_labels(steps), sorted(paths - set(pointers)), pointers, _just_before(store, transaction))


def _remove(transaction: Transaction, models: Models, paths: Collection[Path]) -> None:
    """Raises if a file is pinned, or a link that stays needs it."""
    runs, top = transaction.root, models.top(transaction.root)
    entries = chain.from_iterable(walk(entry, path) for path in sorted(paths) if (entry := find(runs, path)))
    for path, entry in entries:
        if is_pinned(entry):
            named = lookup.by_path(top, path)
            what = "/".join(named) if named and named.step else shown(path)
            raise UsageError(f"{what!r} is pinned, and nothing was removed: run `ckptfs unpin` first")
    transaction.remove(*sorted(paths))
    for path, _ in links.all_links(transaction.root):
        if follow(runs, path) and not follow(transaction.root, path):
            raise UsageError(f"{shown(path)!r} links to it, and nothing was removed: remove that first")


def _successors(models: Models, runs: Directory, model: str) -> list[Step]:
    """The steps that a pointer may name now, the best first. A divergence must still stop the next job."""
    if model not in models.names(runs):
        return []
    timeline = models.timeline(runs, model)
    choice = choose(timeline)
    usable = [timeline.step(each) for each in timeline.scan.steps.values() if not timeline.obstacle(each)]
    return [*filter(None, [choice.diverged, choice.step]), *reversed(usable)]


def _labels(steps: list[Step]) -> list[str]:
    return [f"{step.model}/{step.name}" for step in steps]


def _just_before(store: Store, transaction: Transaction) -> int:
    return max(int(transaction.state.time * 1000), int(store.backend.now() * 1000) - 1)
