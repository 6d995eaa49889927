"""What a typed name means. `gpt2/100`, `models/gpt2/100/` and `runs/gpt2/step-100.pt` are all one step."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from ckptfs.catalog import file_names
from ckptfs.catalog.scanning import LATEST, TOP_MODEL, Scan, all_models
from ckptfs.catalog.suggestions import nearest
from ckptfs.errors import NotFound, UsageError
from ckptfs.store.log.entries import Path, find

T = TypeVar("T")

RUNS, MODELS = "runs", "models"


class Reading(NamedTuple):
    top: str  # runs, models, or empty where it was left out
    path: Path


class Named(NamedTuple):
    model: str  # or a directory of models; empty for all of them
    step: str = ""


def readings(text: str) -> list[Reading]:
    """`runs/x` is x in runs/, or else a name that itself starts with runs. `/runs/x` is only the first."""
    names = tuple(name for name in text.split("/") if name not in ("", "."))
    if ".." in names:
        raise UsageError(f"{text!r} is not a path in a mount, so it cannot have '..' in it")
    if names[:1] not in ((RUNS,), (MODELS,)):
        return [Reading("", names)]
    return [Reading(names[0], names[1:]), *([] if text.startswith("/") else [Reading("", names)])]


def meaning(text: str, look_up: Callable[[Reading], T | None]) -> T | None:
    """What the one reading that leads anywhere leads to. A bare `models` yields to a model of that name."""
    found = [(each, result) for each in readings(text) if (result := look_up(each)) is not None]
    if len(found) > 1 and found[0][0].path:
        top, (inner, outer) = found[0][0].top, ("/".join(each.path) for each, _ in found)
        raise UsageError(f"{text!r} could be {inner!r} or {outer!r}: write /{top}/{inner} or /{top}/{outer}")
    return found[-1][1] if found else None


def named(top: Scan, text: str) -> Named:
    if found := meaning(text, lambda reading: look_up(top, reading)):
        return found
    path, known = readings(text)[0].path, sorted(name for name, _ in all_models(top))
    for depth in reversed(range(1, len(path))):
        if (scan := model_at(top, path[:depth])) and scan.steps:
            model, rest = "/".join(path[:depth]), "/".join(path[depth:])
            raise NotFound(f"the model {model!r} has no step {rest!r}{nearest(rest, [*scan.steps, *scan.models])}")
    name = "/".join(path[:-1] if path[1:] and (path[-1].isdigit() or path[-1] == LATEST) else path)
    raise NotFound(f"there is no model {name!r}{nearest(name, known) or ': runs/ has no checkpoints'}")


def look_up(top: Scan, reading: Reading) -> Named | None:
    first, second = (by_path, by_name) if reading.top == RUNS else (by_name, by_path)
    return first(top, reading.path) or second(top, reading.path)


def model_at(top: Scan, path: Path) -> Scan | None:
    scan: Scan | None = top
    for name in path:
        scan = scan.models.get(name) if scan else None
    return scan


def directory_at(top: Scan, path: Path) -> Scan | None:
    """The scan of a directory of runs/, whether or not it is a model."""
    scan: Scan | None = top
    for name in path:
        scan = scan.below.get(name) if scan else None
    return scan


def by_name(top: Scan, path: Path) -> Named | None:
    """The model or step that is at `path` in models/."""
    if model_at(top, path):
        return Named("/".join(path))
    scan = model_at(top, path[:-1]) if path[1:] else None
    if scan and scan.steps and (path[-1] == LATEST or path[-1] in scan.steps or path[-1] in scan.aliases):
        return Named("/".join(path[:-1]), path[-1])
    return None


def by_path(top: Scan, path: Path) -> Named | None:
    """The model that is at `path` in runs/, or the step that owns it. TensorFlow's prefix stands for its index."""
    scan, names = top, list[str]()
    for depth, name in enumerate(path):
        inner = scan.below.get(name)
        if shown_as := next((each for each, model in scan.models.items() if model is inner), None):
            scan, names = scan.models[shown_as], [*names, shown_as]
            continue
        for rest in (path[depth:], (*path[depth:-1], f"{path[-1]}.index")):
            if find(scan.directory, rest) is not None and (step := _owner(scan, rest[0])):
                return Named("/".join(names) or TOP_MODEL, step)
        return None
    return Named("/".join(names))


def shown(path: Path) -> str:
    """A path below runs/ as the mount has it."""
    return "/".join((RUNS, *path))


def _owner(scan: Scan, name: str) -> str | None:
    own = (step for step, listing in scan.steps.items() if name in dict(listing.entries))
    return next(own, None) or scan.aliases.get(name) or scan.aliases.get(file_names.stem(name))
