"""Lets a Checkpointer know which step its objects were loaded from, by whichever Run of this process."""

import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ckptfs.api.state.frameworks import is_a
from ckptfs.catalog.step import Step

_watching: list["weakref.ref[Loads]"] = []


class Loads:
    """The loads of one model's steps into some objects, for as long as this is kept."""

    def __init__(self, url: str, model: str, objects: Mapping[str, Any], on_load: Callable[[Step], None]) -> None:
        self._source, self._objects, self._on_load = (url, model), objects, on_load
        self._last: dict[str, Callable[[], Step]] = {}  # by object
        _watching.append(weakref.ref(self, _watching.remove))

    def earliest(self) -> Step | None:
        """The earliest step that any of the objects had as its last load."""
        return min((find() for find in list(self._last.values())), key=lambda step: step.mtime_ns, default=None)

    def mark(self) -> Callable[[], None]:
        """Gives a function that forgets the loads so far, and none that come after."""
        seen = dict(self._last)

        def forget() -> None:
            for name, find in seen.items():
                if self._last.get(name) is find:
                    del self._last[name]

        return forget

    def note(self, url: str, step: Step, loaded: Collection[Any]) -> None:
        if (url, step.model) == self._source:
            inner = {id(_unwrapped(value)) for value in loaded}
            if own := [name for name, value in self._objects.items() if id(_unwrapped(value)) in inner]:
                self._last.update(dict.fromkeys(own, step.finder()))
                self._on_load(step)


def announce(url: str, step: Step, loaded: Collection[Any]) -> None:
    for reference in list(_watching):
        if watcher := reference():
            watcher.note(url, step, loaded)


def _unwrapped(value: Any) -> Any:
    if not is_a(value, "torch", "nn.Module"):
        return value
    from ckptfs.api.torch.parameter_names import unwrapped

    return unwrapped(value)
