"""The models in runs/, for the mount and for commands."""

import threading

from ckptfs.catalog import lookup, matorage_buckets, model_folders, scanning
from ckptfs.catalog.latest import latest_step
from ckptfs.catalog.nodes import Contents, Folder
from ckptfs.catalog.step import Reader, Step
from ckptfs.catalog.suggestions import nearest
from ckptfs.errors import NotFound, UsageError
from ckptfs.store.log.entries import Directory, Path


class Models:
    """Each method takes a tree of runs/. One instance serves any number of trees and threads."""

    def __init__(self, contents: Contents) -> None:
        self._reader = Reader(contents)
        self._scan: scanning.Scan | None = None
        self._scanned: Directory | None = None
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
        last = max(self.steps(runs, model), key=lambda each: (each.number or 0, each.mtime_ns))
        why = repr("; ".join(last.incomplete[:3]))[1:-1]  # file names may hold control characters
        raise NotFound(f"the model {name!r} has no complete step: in {last.name!r}, {why}")

    def named(self, runs: Directory, text: str) -> str:
        """The model, or the directory of models, that a typed name means."""
        model, step = lookup.named(self.top(runs), text)
        if step:
            raise UsageError(f"{text.strip('/')!r} is a step: name its model, {model!r}")
        if not model:
            raise UsageError("name a model; `ckptfs ls` lists them")
        return model

    def latest(self, runs: Directory, text: str) -> Path:
        """The path below runs/ that the framework's own loader takes, for the latest complete step of a typed model."""
        return self.latest_step(runs, text).loader_path

    def latest_step(self, runs: Directory, text: str) -> Step:
        model, step = lookup.named(self.top(runs), text)
        return self.step(runs, model if step == scanning.LATEST else self.named(runs, text))

    def top(self, runs: Directory) -> scanning.Scan:
        with self._lock:
            if self._scan is None or self._scanned is not runs:
                arranged = (
                    matorage_buckets.arrange(runs, self._reader.contents)
                    if matorage_buckets.is_matorage(runs)
                    else runs
                )
                self._scanned, self._scan = runs, scanning.scan(arranged, self._scan)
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
