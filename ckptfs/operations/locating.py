"""Finds the file or directory that a PATH argument means. If it is ambiguous, the literal path in the mount wins."""

from ckptfs.catalog import file_names, lookup
from ckptfs.catalog.lookup import MODELS, RUNS, Named, Reading, shown
from ckptfs.catalog.suggestions import nearest
from ckptfs.errors import NotFound, UsageError
from ckptfs.operations.copying.selection import resolve
from ckptfs.operations.history import stored_state, versions
from ckptfs.operations.view import View, view_of
from ckptfs.store.log.entries import Directory, File, Path, find, unpack_path
from ckptfs.store.store import Scope, Store


def in_runs(store: Store, text: str) -> Path:
    """Return the path below runs/ that `text` names, which may have been deleted. It may also name a model or step."""
    for top, path in _readings(text):
        if top != MODELS and _is_known(store, path):
            return path
        if found := _in_models(view_of(store), Reading(top, path)):
            return found
        if top == MODELS and _is_known(store, path):  # a model that was deleted
            return path
    path = _readings(text)[0].path
    parent, names = _deepest(store, path)
    # A step that was pruned has no name in models/ any more, but is known by its number.
    same = [name for name in names if (each := file_names.numbered(name)) and (*parent, str(each.number)) == path]
    if len(same) == 1:
        return (*parent, *same)
    cure = nearest(shown(path[: len(parent) + 1]), sorted(shown((*parent, name)) for name in same or names))
    raise NotFound(f"there is no {shown(path)!r}, now or among what is kept of deleted files{cure}")


def in_mount(view: View, text: str) -> Path:
    """Return the existing path, from the mount's root, that `text` names."""
    scan, errors = view.models.top(view.runs), []
    for top, path in _readings(text):
        only_by_name = _is_step(lookup.by_name(scan, path)) and not _is_step(lookup.by_path(scan, path))
        if not top and only_by_name and isinstance(find(view.runs, path), File | Directory):  # DeepSpeed's `latest`
            name = "/".join(path)
            raise UsageError(f"{name!r} is a step, and something else in runs/: write models/{name} or runs/{name}")
        for each in [MODELS] if top == MODELS else [RUNS, MODELS]:
            try:
                resolve(view, (each, *path))
                return (each, *path)
            except NotFound as error:
                errors.append(error)
    top, path = _readings(text)[0]
    in_step = not top and any(_is_step(lookup.by_name(scan, path[:end])) for end in range(len(path)))
    raise errors[1 if in_step else 0]


def model_directory(store: Store, text: str) -> Path:
    """Return the directory in runs/ of a model, which need not exist yet."""

    def existing(reading: Reading) -> Path | None:
        return reading.path if find(store.runs(Scope(directories=[reading.path])), reading.path) else None

    readings = lookup.readings(text)
    return (readings[1:] and lookup.meaning(text, existing)) or readings[0].path


def _readings(text: str) -> list[Reading]:
    if not text.strip("/."):  # as an unset variable gives
        raise UsageError("PATH is empty: give one as in the mount, such as runs/gpt2")
    return lookup.readings(text)


def _is_known(store: Store, path: Path) -> bool:
    state = stored_state(store, path)
    return find(state.root, path) is not None or bool(versions(state, path))


def _in_models(view: View, reading: Reading) -> Path:
    """Return where a model or a step is in runs/, or () if there is none or it has no path of its own."""
    model, step = lookup.look_up(view.models.top(view.runs), reading) or ("", "")
    if not step:
        first = [view.models.steps(view.runs, name)[0] for name in view.models_in(model)[:1] if model]
        return first[0].paths[0][:-1][: model.count("/") + 1] if first else ()
    path, *others = view.models.step(view.runs, model, step).paths
    if others:
        raise UsageError(f"{model}/{step} is several files: name their directory, or one such as {shown(path)!r}")
    return path


def _is_step(named: Named | None) -> bool:
    return bool(named and named.step)


def _deepest(store: Store, path: Path) -> tuple[Path, set[str]]:
    """Return the deepest directory on `path` that has or had entries, and their names, to suggest a correction."""
    state = stored_state(store, ())
    retired = {unpack_path(each.path) for each in state.history}
    for depth in reversed(range(len(path))):
        parent, entry = path[:depth], find(state.root, path[:depth])
        names = {each[depth] for each in retired if len(each) > depth and each[:depth] == parent}
        if names := names.union(entry.children if isinstance(entry, Directory) else ()):
            return parent, {name for name in names if not file_names.is_temporary(name)}
    return (), set()
