"""What a mount of a store would show, for commands that read it with no mount."""

from dataclasses import dataclass

from ckptfs.errors import NotFound, UsageError
from ckptfs.store.entries import Directory, Path
from ckptfs.store.store import Store
from ckptfs.tree.catalog import LATEST
from ckptfs.tree.contents import StoredContents
from ckptfs.tree.models import Models
from ckptfs.tree.nearest import nearest as nearest
from ckptfs.tree.step import Step

RUNS, MODELS = "runs", "models"


@dataclass(frozen=True)
class View:
    store: Store
    runs: Directory
    contents: StoredContents
    models: Models

    def split(self, name: str) -> tuple[str, str]:
        """The model and the step of MODEL[/STEP]. The step is empty where `name` is a model."""
        name, known = "/".join(filter(None, name.split("/"))), self.models.names(self.runs)
        for spelling in (name, name.removeprefix(f"{MODELS}/")):
            model, _, step = spelling.rpartition("/")
            if spelling in known:
                return spelling, ""
            if model in known:
                return model, step
        candidates = [f"{each}/{step}" for each in known] if model and (step.isdigit() or step == LATEST) else known
        raise NotFound(f"there is no model or step {name!r}{nearest(name, candidates) or ': runs/ has no checkpoints'}")

    def step(self, name: str) -> Step:
        """MODEL/STEP, or the latest step of MODEL."""
        model, step = self.split(name)
        return self.models.step(self.runs, model, step or LATEST)

    def model(self, name: str) -> str:
        model, step = self.split(name)
        if step:
            inside = [each for each in self.models.names(self.runs) if each.startswith(f"{model}/")]
            raise NotFound(f"there is no model {name!r}{nearest(name, [model, *inside])}")
        return model


def view_of(store: Store) -> View:
    contents = StoredContents(store)
    return View(store, store.runs(), contents, Models(contents))


def mount_path(text: str, tops: tuple[str, ...] = (RUNS, MODELS)) -> Path:
    """The names of a PATH argument, which starts with one of `tops`."""
    path = tuple(name for name in text.split("/") if name not in ("", "."))
    if not path or path[0] not in tops or ".." in path:
        starts = " or ".join(f"{top}/" for top in tops)
        raise UsageError(f"PATH is as in the mount: it starts with {starts} and has no '..', unlike {text!r}")
    return path


def shown(path: Path) -> str:
    """A path below runs/ as the mount has it."""
    return "/".join((RUNS, *path))
