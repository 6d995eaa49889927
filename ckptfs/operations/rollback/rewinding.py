"""Makes an earlier step the latest, by setting the later ones aside as a model of their own."""

import re
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain

from ckptfs.catalog.latest import choose, is_later
from ckptfs.catalog.lookup import shown
from ckptfs.catalog.models import Models
from ckptfs.catalog.resuming import SERVING, one_line
from ckptfs.catalog.scanning import TOP_MODEL
from ckptfs.catalog.series import place_of
from ckptfs.catalog.step import Step
from ckptfs.catalog.timeline import Timeline, progress
from ckptfs.errors import UsageError
from ckptfs.operations import pruning
from ckptfs.operations.rollback import links
from ckptfs.operations.rollback.new_model import NewModel, check_name
from ckptfs.operations.rollback.pointer_files import pointer_files, small_file
from ckptfs.store.log.edits import SetAttributes
from ckptfs.store.log.entries import Directory, File, Path, find, pack_path, walk
from ckptfs.store.store import Scope, Store
from ckptfs.writing.conflicts import is_pinned
from ckptfs.writing.transaction import Transaction, commit

# Holds the step of the last `rewind_once`. As a file, it is removed, renamed and restored with its model.
RECORD = ".ckptfs-resumed-from"


@dataclass(frozen=True)
class Rewound:
    """What a rewind did."""

    latest: str  # MODEL/STEP
    set_aside: str | None = None  # the new model, unless nothing had to move
    steps: list[str] = field(default_factory=list)  # those that moved, by the names that they had
    moved: list[str] = field(default_factory=list)  # their paths, and those of links and exports
    pointers: list[str] = field(default_factory=list)  # the pointer files that were rewritten


def rewind(store: Store, models: Models, model: str, step: str | int) -> Rewound:
    return commit(store, lambda transaction: _rewind(transaction, models, model, step), _scope(model))


def rewind_once(store: Store, models: Models, model: str, step: int) -> Rewound | None:
    """Rewind, unless the last call for this model was for the same step. That step need not exist any more."""
    path, text = (*model.split("/"), RECORD), b"%d\n" % step

    def build(transaction: Transaction) -> Rewound | None:
        record = find(transaction.root, path)
        if isinstance(record, File) and store.open(record.content).read(0, len(text)) == text:
            return None
        done = _rewind(transaction, models, model, step)
        transaction.put(path, small_file(transaction, text))
        return done

    return commit(store, build, _scope(model))


def forget_rewind(store: Store, model: str) -> None:
    """Drop the record of `rewind_once`, as a run that starts from nothing must."""
    path = (*model.split("/"), RECORD)
    if find(store.log.state.root, path):
        commit(store, lambda transaction: transaction.remove(path))


def make_way(store: Store, models: Models, loaded: Step, saving: int) -> Rewound | None:
    """Rewind to a step that a job has loaded, if later ones reach the step that it is saving.

    `loaded` may have been pruned since.
    """

    def build(transaction: Transaction) -> Rewound | None:
        if loaded.model not in models.names(transaction.root):
            return None
        timeline = models.timeline(transaction.root, loaded.model)
        later = _later(timeline, loaded)
        if not any(step.number is not None and step.number >= saving for step in later):
            return None
        return _set_aside(transaction, timeline, loaded, {path for step in later for path in step.paths})

    return commit(store, build, _scope(loaded.model))


def _scope(model: str) -> Scope:
    path = tuple(model.split("/"))
    return Scope(trees=[path], directories=[path[:-1]])


def _rewind(transaction: Transaction, models: Models, model: str, step: str | int) -> Rewound:
    timeline = models.timeline(transaction.root, model)
    target = timeline.step(models.step(transaction.root, model, step).listing)
    going = {path for later in _later(timeline, target) for path in later.paths}
    while rivals := _rivals(models, timeline, target, going):
        going |= rivals
    done = _set_aside(transaction, timeline, target, going)
    latest = models.step(transaction.root, model)
    if latest.paths != target.paths:
        raise _refusal(target, f"would not be the latest, but {latest.name} would")
    return replace(done, latest=f"{latest.model}/{latest.name}")


def _later(timeline: Timeline, target: Step) -> list[Step]:
    steps = map(timeline.step, timeline.scan.steps.values())
    return [step for step in steps if step.paths != target.paths and is_later(timeline, step, target)]


def _rivals(models: Models, timeline: Timeline, target: Step, going: set[Path]) -> set[Path]:
    """The paths of the steps that `latest` would still choose, or pass over, once `going` has moved."""
    if obstacle := timeline.obstacle(target.listing):
        raise _refusal(target, obstacle.reason)
    gone = (going | links.aliases(timeline.runs, target.listing.directory, going)) - set(target.paths)
    scan = models.timeline(pruning.without(timeline.runs, gone), target.model).scan
    rest = Timeline(timeline.reader, timeline.runs, target.model, scan)  # in the whole tree, where links still work
    choice = choose(rest)
    winner = choice.diverged or choice.step
    ahead = [winner] if winner and winner.paths != target.paths else map(rest.step, choice.passed_over)
    return {path for step in ahead for path in step.paths} - set(target.paths)


def _refusal(target: Step, why: str) -> UsageError:
    return UsageError(one_line(f"cannot rewind to {target.model}/{target.name}: it {why}"))


def _set_aside(transaction: Transaction, timeline: Timeline, target: Step, going: set[Path]) -> Rewound:
    runs, directory = timeline.runs, target.listing.directory
    everything = [timeline.step(listing) for listing in timeline.scan.steps.values()]
    found = list(pointer_files(timeline, directory))
    going = {*going, *_begun(timeline, target), *_exports(runs, target)}
    going |= links.aliases(runs, directory, going) - {*target.paths, *(pointer.path for pointer in found)}
    steps = [step for step in everything if not going.isdisjoint(step.paths)]
    going.update(path for step in steps for path in step.paths)
    aside = NewModel(transaction, timeline, _free_sibling(runs, directory), keeps_pins=True)
    if going:
        check_name(aside.directory[-1:])
        aside.fill(steps, moved=going)
        _follow_moves(transaction, runs, going, aside)
        _release_shared(transaction, steps, [step for step in everything if going.isdisjoint(step.paths)])
    rewritten = []
    for pointer in found:
        named = [step for step in steps if pointer.names(step)]
        usable = (step for step in reversed(steps) if not timeline.obstacle(step.listing))
        if steps and not any(pointer.write(transaction, step, aside.directory) for step in chain(named, usable)):
            pointer.copy(transaction, aside.directory)  # they are unfinished, and without it might not seem so
        if pointer.names(target):
            continue
        if pointer.write(transaction, target, directory):
            rewritten.append(shown(pointer.path))
        elif named:
            transaction.remove(pointer.path)
    new_model = "/".join(aside.directory) if going else None
    moved = [shown(path) for path in sorted(going)]
    return Rewound(f"{target.model}/{target.name}", new_model, [step.name for step in steps], moved, rewritten)


def _begun(timeline: Timeline, target: Step) -> Iterator[Path]:
    """The directories of later saves that are no steps yet, since they were cut off before their first weights."""
    own = {place.series: place.counters for place in target.listing.places}
    for name, below in timeline.scan.below.items():
        place = None if below.holds_checkpoint else place_of(name, directory=True)
        if place and place.series in own and place.counters > own[place.series]:
            yield (*target.listing.directory, name)


def _exports(runs: Directory, target: Step) -> Iterator[Path]:
    """The snapshots for serving of later steps. A server takes the highest number that it finds."""
    serving = find(runs, (*target.listing.directory, SERVING))
    counts_steps = target.number is not None and target.listing.unit != "epoch"
    number = target.number if counts_steps else progress(target).get("step")
    for name, entry in serving.children.items() if isinstance(serving, Directory) else ():
        if name.isascii() and name.isdigit():
            written_ns = max((it.mtime_ns for _, it in walk(entry) if isinstance(it, File)), default=0)
            if written_ns > target.mtime_ns if number is None else int(name) > number:
                yield (*target.listing.directory, SERVING, name)


def _free_sibling(runs: Directory, directory: Path) -> Path:
    *above, name = directory or (TOP_MODEL,)
    parent, pattern = find(runs, tuple(above)), re.compile(re.escape(name + pruning.SET_ASIDE) + "([0-9]+)")
    taken = map(pattern.fullmatch, parent.children if isinstance(parent, Directory) else ())
    return (*above, f"{name}{pruning.SET_ASIDE}{max((int(each[1]) for each in taken if each), default=0) + 1}")


def _follow_moves(transaction: Transaction, runs: Directory, moved: Collection[Path], aside: NewModel) -> None:
    """Lead the links that stay to where their targets went. The new line is going to reuse the old names."""
    for path, link in links.all_links(runs):
        target = links.destination(runs, path, link)
        if links.top_of(target, moved) and not links.top_of(path, moved):
            transaction.put(path, links.leading_to(aside.place_of(target), path, link))


def _release_shared(transaction: Transaction, moved: list[Step], staying: list[Step]) -> None:
    """Take the pin off each shared file that only steps which have moved held. Their copy of it has the pin."""

    def held(steps: list[Step]) -> set[Path]:
        sharing = (step for step in steps if step.listing.shared and pruning.has_pin(step))
        shared = (
            walk(entry, (*step.listing.directory, name)) for step in sharing for name, entry in step.listing.shared
        )
        return {path for each in shared for path, entry in each if is_pinned(entry)}

    for path in held(moved) - held(staying):
        transaction.add(SetAttributes(pack_path(path), time.time_ns(), pinned=False))
