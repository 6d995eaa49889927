"""Brings a model's complete steps into a local directory."""

import functools
import itertools
import logging
import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from blake3 import blake3

from ckptfs.adapters.sources import BytesSource
from ckptfs.catalog import pointers
from ckptfs.catalog.contents import StoredContents
from ckptfs.catalog.end_markers import is_unfinished_marker
from ckptfs.catalog.file_names import is_temporary
from ckptfs.catalog.groups import LAYERS
from ckptfs.catalog.lookup import shown
from ckptfs.catalog.members import follow
from ckptfs.catalog.models import Models
from ckptfs.catalog.nodes import Blob, Folder, Node
from ckptfs.catalog.scanning import LATEST
from ckptfs.catalog.step import Step
from ckptfs.daemon.ledger import Ledger
from ckptfs.daemon.local_files import is_log, is_pointer
from ckptfs.daemon.pull.placing import LocalChange, Placer, WantedFile
from ckptfs.daemon.pull.pointer_files import true_text
from ckptfs.errors import Damaged, FormatError, NotFound, UsageError
from ckptfs.operations.copying.tree_writer import OutputFile
from ckptfs.operations.pruning import SET_ASIDE
from ckptfs.store.log.entries import Directory, Entry, File, Path, Symlink, find
from ckptfs.store.store import Store
from ckptfs.system import durable

log = logging.getLogger(__name__)

_FIRST_RETRY, _LAST_RETRY = 1.0, 30.0
_MAX_COMPANION = 32 << 20  # a tokenizer is smaller than this, and a data set is not


@dataclass(frozen=True)
class _Delivery:
    """Files that must appear in the local directory together."""

    name: str
    version: bytes
    files: Callable[[], dict[Path, WantedFile]]  # by path below the directory
    whole: Path = ()  # the directory that they make up, if they do
    is_step: bool = True
    is_pointer: bool = False


class Pull:
    """Pulls one model.

    `step` is a name, `latest`, or None for all. `form` is a suffix, `layers`, or None for the files as saved.
    """

    def __init__(self, store: Store, directory: str, base: Path, step: str | None, form: str | None) -> None:
        self.store, self.base, self.model = store, base, "/".join(base)
        self.progress: Callable[[int, int], None] = lambda done, total: None
        self.problems: dict[str, Exception] = {}
        self.pending_bytes = self.pulled_bytes = self.pulled_steps = 0
        self._step, self._form, self._directory = step, form, directory
        self._contents = StoredContents(store)
        self._models = Models(self._contents)
        self._placer = Placer(directory, Ledger(store, directory, base, f"pull as {form}"))
        self._seen: Entry | None = None
        self._retry_at, self._retry_after = 0.0, _FIRST_RETRY
        self._waiting_for = ""
        self._delivered: dict[str, bytes] = {}  # so that a step which its user deletes does not come straight back

    @property
    def failures(self) -> int:
        return len(self.problems) + bool(self._placer.ledger.problem) + bool(self.store.log.problem)

    def newest(self) -> Directory:
        return self.store.runs(self.base, newest=True)

    def work(self, stopped: Callable[[], bool]) -> float:
        """Pull what is missing. Return the time.monotonic at which to look again."""
        self._placer.ledger.save()
        root = self.newest()
        if find(root, self.base) is self._seen and time.monotonic() < self._retry_at:
            return math.inf
        known = self.problems

        def go_on() -> bool:
            return not stopped() and find(self.newest(), self.base) is find(root, self.base)

        try:
            finished = self.pull(root, go_on)
        except NotFound as error:
            if str(error) != self._waiting_for:
                log.info("waiting, since %s", error)
            finished, self._waiting_for = True, str(error)
        for name in self.problems.keys() - known.keys():
            log.warning("not pulled: %s: %s", name, self.problems[name])
        if finished:
            self._seen = find(root, self.base)
            self._retry_at = time.monotonic() + self._retry_after if self.problems else math.inf
            self._retry_after = min(2 * self._retry_after, _LAST_RETRY) if self.problems else _FIRST_RETRY
        return math.inf if finished else 0.0

    def pull(self, root: Directory, go_on: Callable[[], bool] = lambda: True) -> bool:
        """Pull the steps in `root`, newest first. Ask `go_on` after each, and return False if it said to stop."""
        self._placer.ledger.review()
        planned = []
        failed: dict[str, Exception] = {}
        for delivery in self._deliveries(root):
            try:
                if self._delivered.get(delivery.name) != delivery.version:
                    planned.append((delivery, delivery.files()))
            except (FormatError, Damaged) as error:
                failed[delivery.name] = error
        self.pending_bytes = sum(_size(files) for _, files in planned)
        for delivery, files in planned:
            if delivery.is_pointer and any(each.is_step and each.name in failed for each, _ in planned):
                continue
            remaining, written = self.pending_bytes - _size(files), False
            try:
                written = self._deliver(delivery, files)
                self._delivered[delivery.name] = delivery.version
            except (LocalChange, Damaged, UsageError, OSError) as error:
                failed[delivery.name] = error
            self.pending_bytes = remaining
            if written and delivery.is_step:
                self.pulled_steps += 1
                log.info("pulled %s", delivery.name)
                if not go_on():
                    return False
        self.problems = failed | (self._set_aside(root) if self._step == LATEST else {})
        return True

    def close(self) -> None:
        self._placer.ledger.close()

    def _deliver(self, delivery: _Delivery, files: dict[Path, WantedFile]) -> bool:
        def advance(count: int) -> None:
            self.pulled_bytes += count
            self.pending_bytes -= count
            self.progress(self.pulled_bytes, self.pulled_bytes + self.pending_bytes)

        durable.make_directories(self._directory)
        return self._placer.place(files, delivery.whole, advance)

    def _deliveries(self, root: Directory) -> Iterator[_Delivery]:
        steps = self._steps(root)
        if self._form:
            for step in steps:
                whole = (*step.model.split("/")[len(self.base) :], step.name)
                yield _Delivery(
                    f"{step.model}/{step.name}",
                    step.collected.digest,
                    functools.partial(self._converted, step, whole),
                    whole,
                )
            return
        beside = self._companions(root, steps)
        # A configuration is there before its step, and a pointer comes after the step that it names.
        yield from (each for each in beside if not each.is_pointer)
        for step in steps:
            own_directory = step.collected.base != step.listing.directory
            whole = step.collected.base[len(self.base) :] if own_directory else ()
            yield _Delivery(
                f"{step.model}/{step.name}", step.collected.digest, functools.partial(self._as_saved, step), whole
            )
        true = {each.name: each for each in self._pointers(root, steps)}
        if self._step in (None, LATEST):
            yield from (each for each in beside if each.is_pointer and each.name not in true)
        yield from true.values()

    def _steps(self, root: Directory) -> list[Step]:
        if self._step:
            with self._models.sure_of_absence(root, self.model):
                if self._step == LATEST:
                    return [self._models.resume(root, self.model)]
            step = self._models.step(root, self.model, self._step)
            if not step.complete:
                raise NotFound(f"{step.model}/{step.name} is not complete: {step.incomplete[0]}")
            return [step]
        names = [name for name in self._models.names(root) if f"{name}/".startswith(f"{self.model}/")]
        steps = [step for name in names for step in self._models.steps(root, name) if step.complete]
        steps = steps or [self._models.step(root, self.model)]  # raises, with the reason
        return sorted(steps, key=lambda step: (step.mtime_ns, step.number or 0), reverse=True)

    def _set_aside(self, root: Directory) -> dict[str, Exception]:
        """The steps in the directory that a rewind has set aside since. A job would resume from them."""
        found: dict[str, Exception] = {}
        for model in (name for name in self._models.names(root) if name.startswith(self.model + SET_ASIDE)):
            for step in self._models.steps(root, model):
                for name, file in step.files.items():
                    path = step.path_of(name)[len(self.base) :]
                    with suppress(OSError):
                        status = os.stat(os.path.join(self._directory, *path))
                        is_same = (status.st_size, status.st_mtime_ns) == (file.content.size, file.mtime_ns)
                        if is_same and not find(root, (*self.base, *path)):
                            problem = (
                                f"a rewind has set it aside: remove it from {self._directory}, or a job resumes from it"
                            )
                            found[path[0]] = UsageError(problem)
        return found

    def _companions(self, root: Directory, steps: list[Step]) -> list[_Delivery]:
        """Return the small files that belong to no step, and links to steps' files, such as `last.ckpt`."""
        found, coming = [], {file.content.id for step in steps for file in step.files.values()}
        for model, directory in {step.model: step.listing.directory for step in steps}.items():
            listings = (step.listing for step in self._models.steps(root, model))
            owned = {name for listing in listings for name, _ in listing.entries + listing.shared}
            folder = find(root, directory)
            for name, entry in folder.children.items() if isinstance(folder, Directory) else ():
                is_record = is_log(name) and not name.endswith(".txt")  # tokenizers have vocab.txt
                wanted = name not in owned and not (is_temporary(name) or is_record or is_unfinished_marker(name))
                file = follow(root, path := (*directory, name)) if wanted else None
                if not isinstance(file, File):
                    continue
                is_alias = isinstance(entry, Symlink) and file.content.id in coming
                if is_alias or (file is entry and file.content.size <= _MAX_COMPANION):
                    files, is_last = {path[len(self.base) :]: self._wanted(file)}, is_alias or is_pointer(name)
                    found.append(_Delivery(shown(path), file.content.id, files.copy, (), False, is_last))
        return found

    def _pointers(self, root: Directory, steps: list[Step]) -> Iterator[_Delivery]:
        """Yield the pointer files that can name one of these steps, so that they do."""
        by_directory = defaultdict(list)
        for step in steps:
            by_directory[step.listing.directory].append(step)
        for (directory, pulled), pointer in itertools.product(by_directory.items(), pointers.BY_NAME.values()):
            folder, below = find(root, directory), directory[len(self.base) :]
            if not isinstance(folder, Directory):
                continue
            if text := true_text(pointer, folder, pulled, os.path.join(self._directory, *below)):
                # With the store's time, a later push does not take it for an edit.
                mtime_ns = (folder.children.get(pointer.name) or pulled[0]).mtime_ns
                copy = OutputFile(len(text), 0o644, mtime_ns, functools.partial(BytesSource, text))
                version = blake3(text).digest(16)
                files = {(*below, pointer.name): WantedFile(copy, version)}
                yield _Delivery(shown((*directory, pointer.name)), version, files.copy, (), False, True)

    def _as_saved(self, step: Step) -> dict[Path, WantedFile]:
        """Return the files as they were saved, with each link replaced by its target."""
        base = step.collected.base[len(self.base) :]
        return {(*base, *name.split("/")): self._wanted(file) for name, file in step.files.items()}

    def _wanted(self, file: File) -> WantedFile:
        read = functools.partial(self._contents.open_whole, file.content)
        return WantedFile(OutputFile(file.content.size, file.mode, file.mtime_ns, read), file.content.id)

    def _converted(self, step: Step, whole: Path) -> dict[Path, WantedFile]:
        name = LAYERS if self._form == LAYERS else f"model.{self._form}"
        node: Node | None = self._models.root(step.runs)
        for part in (*step.model.split("/"), step.name, name):
            node = node.child(part) if isinstance(node, Folder) else None
        if node is None:
            why = "the format cannot hold its tensors" if step.grouping.model else "no group is clearly its model"
            raise FormatError(f"there is no {name}, since {why}")
        nodes = (
            {(name, each): node.child(each) for each in node.names()} if isinstance(node, Folder) else {(name,): node}
        )
        return {
            (*whole, *path): WantedFile(
                OutputFile(blob.size, 0o644, blob.mtime_ns, blob.open), blake3(repr(blob.version).encode()).digest(16)
            )
            for path, blob in nodes.items()
            if isinstance(blob, Blob)
        }


def _size(files: dict[Path, WantedFile]) -> int:
    return sum(file.copy.size for file in files.values())
