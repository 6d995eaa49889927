"""`ckptfs log` and `restore`."""

from typing import TYPE_CHECKING, Any

import click

from ckptfs.cli import arguments, completion
from ckptfs.cli.access import Access
from ckptfs.cli.options import json_option, store_options
from ckptfs.cli.output import text, times
from ckptfs.cli.output.tables import print_json, print_lines, print_table
from ckptfs.errors import UsageError

if TYPE_CHECKING:
    from ckptfs.operations.history import Version


@click.command()
@arguments.store
@arguments.name("path", "[PATH]", complete=completion.logged_paths, default="runs")
@json_option
@store_options
def log(access: Access, store: str, path: str, as_json: bool) -> None:
    """List the versions of a file, or of the files below a directory.

    PATH is in runs/. The last to change come first. Replaced and deleted files are listed until they
    are collected, and `ckptfs restore` brings them back.
    """
    from ckptfs.operations.history import stored_state, versions
    from ckptfs.operations.locating import in_runs

    with access.reading(store) as opened:
        below = in_runs(opened, path)
        lines = sorted(versions(stored_state(opened, below), below).items())
    lines.sort(key=lambda pair: pair[1][-1].until or pair[1][-1].since or 0, reverse=True)
    found = [_describe(version) for _, line in lines for version in reversed(line)]
    if as_json:
        return print_json(found)
    print_table("SAVED >SIZE STATE ~BY ~PATH", map(_row, found))


@click.command()
@arguments.store
@arguments.name("path", "PATH", complete=completion.logged_paths, required=True)
@click.option("--at", metavar="TIME", help="As it was at this time, as `log` prints it, or this long ago, as in 10m.")
@json_option
@store_options
def restore(access: Access, store: str, path: str, at: str | None, as_json: bool) -> None:
    """Bring back what was deleted, overwritten or cut short.

    PATH is in runs/. A file gets the version before, or the last whole one if it is cut short. A
    directory gets back what was deleted or cut short below it. What is replaced can be restored in its turn.
    """
    from ckptfs.operations import restoring
    from ckptfs.operations.locating import in_runs

    with access.writing(store) as opened:
        below = in_runs(opened, path)
        done = restoring.restore(opened, below, None if at is None else times.parse(at, opened.backend.now()))
    found = [_describe(version) for version in sorted(done.versions, key=lambda version: version.path)]
    if as_json:
        print_json({"restored": found, "blocked": done.blocked})
    else:
        print_lines(map(_restored, found) if found else [f"{path.strip('/')} is as it was then: nothing to restore."])
    if done.blocked:
        print_lines(done.blocked, err=True)
        raise click.exceptions.Exit(UsageError.exit_code)


def _describe(version: "Version") -> dict[str, Any]:
    from ckptfs.catalog.lookup import shown
    from ckptfs.operations.history import is_cut_short

    return {
        "path": shown(version.path),
        "size": version.file.content.size,
        "saved": None if version.since is None else times.exact(version.since),
        "until": None if version.until is None else times.exact(version.until),
        "saved_by": version.file.saved_by or None,
        "removed_by": version.removed_by or None,
        "state": "current" if version.until is None else "deleted" if version.deleted else "replaced",
        "cut_short": is_cut_short(version.file),
        "last_whole": version.last_whole,
        "pinned": version.file.pinned,
    }


def _row(version: dict[str, Any]) -> list[str]:
    author, remover = version["saved_by"] or "-", version["removed_by"]
    by = f"{author}, {version['state']} by {remover}" if remover and remover != author else author
    return [version["saved"] or "earlier", text.size(version["size"]), _state(version), by, version["path"]]


def _state(version: dict[str, Any]) -> str:
    flags = [flag.replace("_", " ") for flag in ("cut_short", "pinned") if version[flag]]
    return ", ".join(["last whole" if version["last_whole"] else version["state"], *flags])


def _restored(version: dict[str, Any]) -> str:
    which = f"saved {version['saved']}" if version["saved"] else "the last whole version"
    return f"Restored {version['path']} ({text.size(version['size'])}, {which}{', cut short' * version['cut_short']})"
