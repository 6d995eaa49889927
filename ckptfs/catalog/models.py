"""The models in runs/, for the mount and for commands."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ckptfs.catalog import lookup, matorage_buckets, model_folders, resuming, scanning
from ckptfs.catalog.latest import choose, latest_step
from ckptfs.catalog.nodes import Contents, Folder
from ckptfs.catalog.step import Reader, Step
from ckptfs.catalog.suggestions import nearest
from ckptfs.catalog.timeline import Timeline
from ckptfs.errors import NotFound, UsageError
from ckptfs.store.log.entries import Directory, Path

log = logging.getLogger(__name__)

Tell = Callable[[str], object]


class Models:
    """Each method takes a tree of runs/. One instance serves any number of trees and threads."""

    def __init__(self, contents: Contents) -> None:
        self._reader = Reader(contents)
        self._scan: scanning.Scan | None = None
        self._scanned: Directory | None = None
        self._is_matorage = False
        self._root: tuple[scanning.Scan, Folder] | None = None
        self._lock = threading.Lock()

    def root(self, runs: Directory) -> Folder:
        """The directory models/."""
        top, root = self.top(runs), self._root
        if root is None or root[0] is not top:
            root = self._root = top, model_folders.root(self._reader, top)
        return root[1]

    def names(self, runs: Directory) -> list[str]:
        """Every model that has steps."""
        return sorted(name for name, _ in scanning.all_models(self.top(runs)))

    def steps(self, runs: Directory, model: str) -> list[Step]:
        """The numbered steps in order, then the others by name."""
        name, scan, tree = self._model(runs, model)
        return [Step(self._reader, tree, name, listing) for listing in scan.steps.values()]

    def step(self, runs: Directory, model: str, step: str | int = scanning.LATEST) -> Step:
        name, scan, tree = self._model(runs, model)
        if step != scanning.LATEST:
            listing = scan.steps.get(scan.aliases.get(str(step), str(step)))
            if listing is None:
                raise NotFound(f"the model {name!r} has no step {str(step)!r}{nearest(str(step), scan.steps)}")
            return Step(self._reader, tree, name, listing)
        if found := latest_step(self._reader, tree, name, scan):
            return found
        timeline = self.timeline(runs, model)
        raise resuming.no_usable_step(timeline, choose(timeline))

    def latest_name(self, runs: Directory, model: str) -> str | None:
        """Where the model's link `latest` leads, if it has one."""
        name, scan, tree = self._model(runs, model)
        found = latest_step(self._reader, tree, name, scan)
        return found.name if found else None

    def timeline(self, runs: Directory, model: str) -> Timeline:
        name, scan, tree = self._model(runs, model)
        return Timeline(self._reader, tree, name, scan)

    def resume(self, runs: Directory, model: str, tell: Tell = log.warning, numbered_only: bool = False) -> Step:
        """The step that a job resumes from. NotFound means that there is none, and the job may start from nothing.

        `tell` gets a line for each newer step that is passed over.
        """
        timeline = self.timeline(runs, model)
        choice = choose(timeline, numbered_only)
        step = resuming.step_to_resume(timeline, choice)
        if lost := self._reader.contents.lost_commits():
            tell(str(lost))
        for listing, obstacle in choice.passed_over.items():
            tell(resuming.one_line(f"passed over {timeline.model}/{listing.name}, which {obstacle.reason}"))
        return step

    @contextmanager
    def sure_of_absence(self, runs: Directory, model: str) -> Iterator[None]:
        """Let a NotFound through only if nothing in the model's directory may be a checkpoint."""
        try:
            yield
        except NotFound:
            if lost := self._reader.contents.lost_commits():
                raise lost from None
            for reading in lookup.readings(model):
                path = reading.path[:-1] if reading.path[-1:] == (scanning.LATEST,) else reading.path
                if path and (scan := lookup.directory_at(self.top(runs), path)):
                    resuming.check_for_other_saves(self._reader.contents, "/".join(path), scan)
            raise

    def named(self, runs: Directory, text: str) -> str:
        """The model, or the directory of models, that a typed name means."""
        model, step = lookup.named(self.top(runs), text)
        if step:
            raise UsageError(f"{text.strip('/')!r} is a step: name its model, {model!r}")
        if not model:
            raise UsageError("name a model; `ckptfs ls` lists them")
        return model

    def latest(self, runs: Directory, text: str, tell: Tell = log.warning) -> Path:
        """The path below runs/ that the framework's own loader takes, for the latest complete step of a typed model."""
        return self.latest_step(runs, text, tell).loader_path

    def latest_step(self, runs: Directory, text: str, tell: Tell = log.warning) -> Step:
        """As `resume`, for a typed name, and for a caller who cannot know what else the directory holds."""
        with self.sure_of_absence(runs, text):
            model, step = lookup.named(self.top(runs), text)
            return self.resume(runs, model if step == scanning.LATEST else self.named(runs, text), tell)

    def top(self, runs: Directory) -> scanning.Scan:
        contents = self._reader.contents
        patterns = contents.step_patterns()
        with self._lock:
            if self._scan is None or self._scanned is not runs or self._scan.patterns != patterns:
                self._is_matorage = matorage_buckets.is_matorage(runs, None if self._is_matorage else self._scanned)
                arranged = matorage_buckets.arrange(runs, contents) if self._is_matorage else runs
                self._scanned, self._scan = runs, scanning.scan(arranged, self._scan, patterns)
            return self._scan

    def _model(self, runs: Directory, model: str) -> tuple[str, scanning.Scan, Directory]:
        """Its name, its steps, and the tree that they are in, which for a matorage bucket is not `runs`."""
        parts = tuple(filter(None, model.split("/")))
        name, top = "/".join(parts), self.top(runs)
        scan = lookup.model_at(top, parts)
        if scan and parts and scan.steps:
            return name, scan, top.directory
        names = self.names(runs)
        inside = [each for each in names if each.startswith(name + "/")]
        raise NotFound(f"there is no model {name!r}{nearest(name, inside or names) or ': runs/ has no checkpoints'}")
