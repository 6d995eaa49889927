"""`ckptfs mount`, `unmount`, `flush` and `status`."""

import dataclasses
import json
import os
import signal
import sys
import threading
from collections.abc import Callable

import click

from ckptfs import control
from ckptfs.cli import service, text
from ckptfs.cli.options import DURATION, SIZE, Access, refuse_mountpoint, store_options
from ckptfs.errors import StoreError, UsageError
from ckptfs.mount import mountpoint


@click.command()
@click.argument("paths", nargs=-1, required=True, metavar="[STORE] MOUNTPOINT")
@click.option("--foreground", is_flag=True, help="Stay in the foreground and log to the standard error.")
@click.option("--read-only", is_flag=True, help="Write nothing to the store.")
@click.option("--write-back", is_flag=True, help="Let close return before the file is in the store.")
@click.option("--allow-other", is_flag=True, help="Let every user of this machine read and write.")
@click.option("--spool-size", type=SIZE, default="20G", help="Writers wait while this much is closed and not stored.")
@click.option("--grace", type=DURATION, default="1h", help="How long deleted and replaced files are kept.")
@service.metrics_option
@store_options
def mount(
    access: Access,
    paths: tuple[str, ...],
    foreground: bool,
    read_only: bool,
    write_back: bool,
    allow_other: bool,
    spool_size: float,
    grace: float,
    metrics_port: int | None,
) -> None:
    """Mount a store, and return when it is ready.

    With no STORE, a local one in your data directory is used.
    """
    import platformdirs

    from ckptfs.mount.background import run_in_background
    from ckptfs.store.places import default_cache_dir, is_inside, is_local, refuse_inside

    if len(paths) > 2:
        raise click.UsageError("Give at most a store and a mountpoint.")
    store = paths[0]
    if len(paths) == 1:
        os.makedirs(data := platformdirs.user_data_dir("ckptfs"), mode=0o700, exist_ok=True)
        store = os.path.join(data, "store")
    store = os.path.abspath(os.path.expanduser(store)) if is_local(store) else store
    if not is_local(paths[-1]):
        raise UsageError("give a directory to mount it on: ckptfs mount STORE MOUNTPOINT")
    path, cache_dir = os.path.abspath(paths[-1]), os.path.abspath(access.cache_dir or default_cache_dir())
    refuse_mountpoint(store)
    refuse_inside(store, path, "its mountpoint")
    refuse_inside(store, cache_dir, "its cache")
    if is_inside(store, path) or is_inside(cache_dir, path):
        raise UsageError(f"neither the store nor the cache may be inside the mountpoint {path}")
    mountpoint.check_fuse()
    mountpoint.prepare(path)

    def daemon(ready: Callable[[], None]) -> None:
        from ckptfs.mount import server
        from ckptfs.tree.filesystem import Filesystem, Options

        server.tune_process()
        service.start_logging()
        opened = dataclasses.replace(access, cache_dir=cache_dir).open(store)
        os.chdir("/")
        filesystem = Filesystem(opened, Options(read_only, write_back, int(spool_size), grace))
        if metrics_port:
            from ckptfs.cli import metrics

            metrics.serve(
                metrics_port,
                opened,
                (),
                lambda: filesystem.status().pending_bytes,
                lambda: len(filesystem.status().errors),
            )
        mounted = threading.Event()

        def announce() -> None:
            mounted.set()
            service.notify("READY=1")
            ready()

        # The server answers SIGTERM while it serves. One that follows an unmount must not cut its last uploads short.
        signal.signal(signal.SIGTERM, lambda *_: None if mounted.is_set() else sys.exit())
        server.serve(filesystem, path, allow_other, announce)

    if foreground:
        daemon(lambda: None)
    else:
        os.makedirs(cache_dir, mode=0o700, exist_ok=True)
        run_in_background(daemon, os.path.join(cache_dir, "mount.log"))


@click.command()
@click.argument("path", metavar="MOUNTPOINT")
@click.option("--force", is_flag=True, help="Do not wait. What is not stored is published by the next mount.")
def unmount(path: str, force: bool) -> None:
    """Store what is pending, then unmount."""
    try:
        mountpoint.unmount(path, force)
    except StoreError as error:
        raise type(error)(f"{error}; still mounted, and nothing is lost: try again, or add --force") from error


@click.command()
@click.argument("path", metavar="MOUNTPOINT")
def flush(path: str) -> None:
    """Wait until all that was closed is in the store."""
    control.ask(path, "flush")


@click.command()
@click.argument("path", metavar="MOUNTPOINT")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def status(path: str, as_json: bool) -> None:
    """Show a mount's store, pending work and errors. Exits with 4 if there are errors."""
    found = control.ask(path, "status")
    rows = [
        ("store", f"{found['store']} at {found['endpoint']}" if found["endpoint"] else found["store"]),
        ("commit", str(found["commit"])),
        ("pending", f"{text.count(found['pending_changes'], 'change')}, {text.size(found['pending_bytes'])}"),
        *(("writing", f"runs/{name}") for name in found["being_written"]),
        ("cache", f"{text.size(found['cache_bytes'])} of {text.size(found['cache_limit'])}"),
        ("traffic", f"{text.size(found['sent_bytes'])} sent, {text.size(found['fetched_bytes'])} fetched"),
        *(("error", error) for error in found["errors"]),
    ]
    click.echo(json.dumps(found) if as_json else "\n".join(f"{key:9}{text.printable(value)}" for key, value in rows))
    if found["errors"]:
        raise click.exceptions.Exit(StoreError.exit_code)
