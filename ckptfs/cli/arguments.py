"""The STORE argument, and those that name something in a store. Local paths become names for `catalog.lookup`."""

import os
from collections.abc import Callable
from typing import TypeVar

import click

from ckptfs import control
from ckptfs.cli import completion
from ckptfs.cli.access import url_of
from ckptfs.errors import UsageError

Command = TypeVar("Command", bound=Callable[..., None])

_TOPS = (("runs",), ("models",))

store = click.argument("store", shell_complete=completion.local_paths)


def name(
    parameter: str, metavar: str, complete: completion.Completer, required: bool = False, default: str = ""
) -> Callable[[Command], Command]:
    """Declare an argument for a model, a step or a path. If it is optional, a STORE inside a mount can supply it."""

    def read(context: click.Context, _: click.Parameter, typed: str | None) -> str:
        return in_store(context.params["store"], typed or "") or default

    return click.argument(parameter, metavar=metavar, required=required, callback=read, shell_complete=complete)


def in_store(store: str, typed: str) -> str:
    """Return the name `typed`. If it or STORE is a local path into the store, return the path from the mount's root."""
    names = tuple(filter(None, typed.split("/")))
    is_path = typed.startswith("/") or names[:1] in ((".",), ("..",))
    _, inner = control.locate(typed) or ("", ())
    # A bare name that only happens to lead into a mount, by a link or from the working directory, is a name.
    if inner[:1] in _TOPS and (is_path or names[1:][-len(inner) :] == inner):
        if url_of(typed) != url_of(store):
            raise UsageError(f"{typed} is in a mount of {url_of(typed)}, and not of {store}")
        return "/".join(("", *inner))
    if place := control.locate(store):
        return "/".join(("", *place[1], *names)) if place[1] and names[:1] not in _TOPS else typed
    if is_path and os.path.isabs(url := url_of(store)) and os.path.lexists(typed):
        below = os.path.relpath(os.path.join(os.path.realpath(os.path.dirname(typed)), os.path.basename(typed)), url)
        return typed if below.partition("/")[0] == ".." else f"/runs/{below}"
    return typed
