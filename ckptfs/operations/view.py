"""The runs/ and models/ that a mount would show, for commands that work without a mount."""

from dataclasses import dataclass

from ckptfs.catalog import lookup
from ckptfs.catalog.contents import StoredContents
from ckptfs.catalog.models import Models
from ckptfs.catalog.scanning import LATEST
from ckptfs.catalog.step import Step
from ckptfs.errors import UsageError
from ckptfs.store.log.entries import Directory
from ckptfs.store.store import Store


@dataclass(frozen=True)
class View:
    """A snapshot of a store. Its methods take names as users type them."""

    store: Store
    runs: Directory
    contents: StoredContents
    models: Models

    def named(self, text: str) -> lookup.Named:
        return lookup.named(self.models.top(self.runs), text)

    def named_step(self, text: str) -> lookup.Named:
        """As `named`, where a model alone will not do."""
        found = self.named(text)
        if not found.step:
            raise UsageError(f"{text!r} is a model: name one of its steps, such as {found.model or 'MODEL'}/latest")
        return found

    def step(self, text: str) -> Step:
        """Return the step that MODEL/STEP names, or the latest step of MODEL."""
        model, step = self.named(text)
        if not model:
            raise UsageError("name a model or a step; `ckptfs ls` lists them")
        return self.models.step(self.runs, model, step or LATEST)

    def model(self, text: str) -> str:
        """Return the full name of a model, or of a directory of models."""
        return self.models.named(self.runs, text)

    def models_in(self, directory: str) -> list[str]:
        """Return the model of that name and those below it, or all models for an empty name."""
        return [each for each in self.models.names(self.runs) if f"{each}/".startswith(directory and f"{directory}/")]


def view_of(store: Store) -> View:
    contents = StoredContents(store)
    return View(store, store.runs(), contents, Models(contents))
