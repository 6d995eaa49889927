"""Shell completion of stores, models, steps and paths."""

import os
import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import click
from click.shell_completion import BashComplete, CompletionItem, add_completion_class

from ckptfs.cli.access import Access
from ckptfs.errors import CkptfsError

if TYPE_CHECKING:
    from ckptfs.operations.view import View

_DEADLINE = 2.0  # somebody is waiting at a prompt

Completer = Callable[[click.Context, click.Parameter, str], list[str]]


@add_completion_class
class _Bash(BashComplete):
    """Completion for bash, which splits words at : and =, as in s3://bucket, and replaces only the last part."""

    _kept = ""

    def get_completion_args(self) -> tuple[list[str], str]:
        arguments, typed = super().get_completion_args()
        *arguments, typed = re.sub(r"\0([:=]+)(\0|\Z)", r"\1", "\0".join([*arguments, typed])).split("\0")
        self._kept = re.sub(r"[^:=]*\Z", "", typed)
        return arguments, typed

    def format_completion(self, item: CompletionItem) -> str:
        return super().format_completion(CompletionItem(item.value.removeprefix(self._kept), item.type))


def local_paths(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    return [CompletionItem(typed, type="file")]


def _from_store(candidates: Callable[["View", str], Iterable[str]]) -> Completer:
    def complete(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
        from ckptfs.operations.view import view_of
        from ckptfs.store.data.cache import DEFAULT_CACHE_SIZE

        def matching(start: str) -> set[str]:
            return {name for name in candidates(view, start) if name.startswith(start) and name.isprintable()}

        given = context.params
        access = Access(given.get("endpoint_url"), given.get("cache_dir"), DEFAULT_CACHE_SIZE, _DEADLINE)
        try:
            with access.reading(os.path.expanduser(given["store"] or "")) as store:
                view = view_of(store)
                found = matching(typed)
                # A shell ends the word after a lone match, so a directory comes with what is in it.
                if len(found) == 1 and (only := min(found)).endswith("/"):
                    found |= matching(only)
        except (CkptfsError, OSError):
            return []
        return sorted(found)

    return complete


@_from_store
def models(view: "View", typed: str) -> Iterable[str]:
    return view.models.names(view.runs)


@_from_store
def steps(view: "View", typed: str) -> Iterable[str]:
    for model in view.models.names(view.runs):
        if typed.startswith(f"{model}/"):
            names = ["latest", *(step.name for step in view.models.steps(view.runs, model))]
            yield from (f"{model}/{name}" for name in names)
        else:
            yield f"{model}/"


@_from_store
def mount_paths(view: "View", typed: str) -> Iterable[str]:
    from ckptfs.catalog.nodes import Blob, Folder
    from ckptfs.operations.copying.selection import resolve
    from ckptfs.operations.locating import in_mount
    from ckptfs.store.log.entries import Directory

    parent, _, start = typed.rpartition("/")
    if not parent:
        return ["runs/", "models/"]
    match resolve(view, in_mount(view, parent))[1]:
        case Directory(children=children):
            return [f"{parent}/{name}{'/' * isinstance(each, Directory)}" for name, each in children.items()]
        case Folder(names=names, child=child):
            wanted = (name for name in names() if name.startswith(start))
            return [f"{parent}/{name}{'' if isinstance(child(name), Blob) else '/'}" for name in wanted]
    return []


@_from_store
def logged_paths(view: "View", typed: str) -> Iterable[str]:
    """Complete the paths in the store's history, including those of deleted files."""
    from ckptfs.operations.history import stored_state, versions
    from ckptfs.operations.locating import in_runs

    parent = typed.rpartition("/")[0]
    if not parent:
        return ["runs/"]
    top = in_runs(view.store, parent)
    below = (path[len(top) :] for path in versions(stored_state(view.store, top), top))
    return [f"{parent}/{path[0]}{'/' * (len(path) > 1)}" for path in below if path]
