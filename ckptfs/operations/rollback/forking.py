"""Starts a new model at a step of another. Both refer to the same stored chunks."""

from dataclasses import dataclass

from ckptfs.catalog import lookup, scanning
from ckptfs.catalog.models import Models
from ckptfs.catalog.resuming import one_line
from ckptfs.errors import UsageError
from ckptfs.operations.rollback.new_model import NewModel, check_name
from ckptfs.operations.rollback.pointer_files import pointer_files
from ckptfs.store.log.entries import Directory, Path, find
from ckptfs.store.log.settings import step_patterns
from ckptfs.store.store import Scope, Store
from ckptfs.writing.transaction import Transaction, commit


@dataclass(frozen=True)
class Forked:
    """What a fork did. Each step is given as MODEL/STEP."""

    source: str
    model: str
    latest: str


def fork(store: Store, models: Models, model: str, step: str | int, directory: Path) -> Forked:
    check_name(directory)
    name = "/".join(directory)

    def build(transaction: Transaction) -> Forked:
        runs = transaction.root
        timeline, source = models.timeline(runs, model), models.step(runs, model, step)
        label, obstacle = f"{source.model}/{source.name}", timeline.obstacle(source.listing)
        # With no earlier step beside it, the copy of a diverged or mixed step would pass for sound.
        if obstacle and obstacle.kind != "lacking":
            raise UsageError(one_line(f"cannot fork {label}: it {obstacle.reason}"))
        _check_free(models, runs, directory)
        NewModel(transaction, timeline, directory, keeps_pins=False).fill([source], copied=source.paths)
        for pointer in pointer_files(timeline, source.listing.directory):
            pointer.write(transaction, source, directory)
        top = scanning.scan(transaction.root, models.top(runs), step_patterns(transaction.settings))
        if not (forked := lookup.model_at(top, directory)) or not forked.steps:
            raise UsageError(f"a model cannot be called {name!r}: it would be read as a step of the one above it")
        return Forked(label, name, f"{name}/{next(iter(forked.steps))}")

    return commit(store, build, Scope(trees=[tuple(model.split("/")), directory], directories=[directory[:-1]]))


def _check_free(models: Models, runs: Directory, directory: Path) -> None:
    for depth in range(1, len(directory) + 1):
        path = directory[:depth]
        entry, named = find(runs, path), lookup.by_path(models.top(runs), path)
        if not isinstance(entry, Directory | None) or (named and named.step):
            raise UsageError(f"{lookup.shown(path)!r} is a file or a step, and cannot hold a model")
    if isinstance(entry, Directory) and entry.children:
        raise UsageError(f"{lookup.shown(directory)!r} exists: a fork needs a new name")
