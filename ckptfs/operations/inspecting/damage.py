"""Which steps a set of damaged files belongs to."""

from collections.abc import Iterable

from ckptfs.catalog.contents import StoredContents
from ckptfs.catalog.models import Models
from ckptfs.store.log.entries import File, Path, find
from ckptfs.store.store import Store


def damaged_steps(store: Store, paths: Iterable[Path]) -> list[str]:
    """Return the steps that contain any of the files at `paths`, as MODEL/STEP."""
    root, models = store.log.state.root, Models(StoredContents(store))
    damaged = {file.content.id for path in paths if isinstance(file := find(root, path), File)}
    steps = (step for model in (models.names(root) if damaged else ()) for step in models.steps(root, model))
    return [f"{s.model}/{s.name}" for s in steps if any(file.content.id in damaged for file in s.files.values())]
