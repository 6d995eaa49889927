"""`ckptfs mount`, `unmount`, `flush` and `status`."""

import grp
import logging
import os
import pwd
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click

from ckptfs import control
from ckptfs.cli.access import Access, novelty, refuse_mountpoint
from ckptfs.cli.options import SIZE, grace_option, json_option, store_options
from ckptfs.cli.output import text
from ckptfs.cli.output.tables import print_json, print_lines
from ckptfs.cli.services import supervisor
from ckptfs.errors import StoreError, UsageError
from ckptfs.mount import mountpoint
from ckptfs.mount.sharing import Sharing
from ckptfs.store.log.settings import GRACE


def _id_of(context: click.Context, option: click.Parameter, name: str | None) -> int | None:
    if name is None:
        return None
    if name.isascii() and name.isdigit() and int(name) < 2**32 - 1:
        return int(name)
    try:
        return pwd.getpwnam(name).pw_uid if option.name == "uid" else grp.getgrnam(name).gr_gid
    except KeyError:
        raise click.BadParameter(f"this machine knows no {name!r}: give a name that it has, or a number") from None


@contextmanager
def _interruptible() -> Iterator[None]:
    """Let Ctrl-C kill the process. A handler could not run while a request to the mount waits."""
    handler = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, signal.SIG_DFL if callable(handler) else handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


@click.command()
@click.argument("paths", nargs=-1, required=True, metavar="[STORE] MOUNTPOINT")
@click.option("--foreground", is_flag=True, help="Stay in the foreground and log to the standard error.")
@click.option("--read-only", is_flag=True, help="Write nothing to the store.")
@click.option("--write-back", is_flag=True, help="Let close return before the file is in the store.")
@click.option("--uid", metavar="USER", callback=_id_of, help="Give the files to this user, and check their modes.")
@click.option("--gid", metavar="GROUP", callback=_id_of, help="Give the files to this group, and check their modes.")
@click.option("--allow-other", is_flag=True, help="Without --uid or --gid: let every user read and write everything.")
@click.option("--kernel-option", "kernel_options", multiple=True, hidden=True)  # from the helper for fstab
@click.option("--spool-size", type=SIZE, default="20G", help="Writers wait while this much is closed and not stored.")
@grace_option
@supervisor.metrics_option
@store_options
def mount(
    access: Access,
    paths: tuple[str, ...],
    foreground: bool,
    read_only: bool,
    write_back: bool,
    uid: int | None,
    gid: int | None,
    allow_other: bool,
    kernel_options: tuple[str, ...],
    spool_size: float,
    grace: float | None,
    metrics_port: int | None,
) -> None:
    """Mount a store, and return when it is ready.

    With no STORE, a local one in your data directory is used.
    """
    import platformdirs

    from ckptfs.mount.background import run_in_background
    from ckptfs.system.paths import is_local

    if len(paths) > 2:
        raise click.UsageError("Give at most a store and a mountpoint.")
    if os.getuid() and uid not in (None, os.getuid()):
        raise UsageError("only root can give a mount to another user: share it with --gid")
    store = paths[0]
    if len(paths) == 1:
        os.makedirs(data := platformdirs.user_data_dir("ckptfs"), mode=0o700, exist_ok=True)
        store = os.path.join(data, "store")
    if not is_local(paths[-1]):
        raise UsageError("give a directory to mount it on: ckptfs mount STORE MOUNTPOINT")
    path, cache_dir = os.path.abspath(paths[-1]), access.cache
    refuse_mountpoint(store)
    access.keep_apart(store, path, "its mountpoint")
    notice = novelty(store)
    mountpoint.check_fuse()
    mountpoint.prepare(path)

    def daemon(ready: Callable[[], None]) -> None:
        from ckptfs.mount import server
        from ckptfs.mount.vfs.filesystem import Filesystem, Options

        server.tune_process()
        supervisor.start_logging()
        opened = access.open(store)
        if grace is not None and not read_only:
            opened.configure(GRACE, grace)
        if notice:
            logging.getLogger("ckptfs").info("%s", notice)
        os.chdir("/")
        filesystem = Filesystem(opened, Options(read_only, write_back, int(spool_size)))
        if metrics_port:
            from ckptfs.cli.services import metrics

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
            supervisor.notify("READY=1")
            ready()

        # The server answers SIGTERM while it serves. One that follows an unmount must not cut its last uploads short.
        signal.signal(signal.SIGTERM, lambda *_: None if mounted.is_set() else sys.exit())
        server.serve(filesystem, path, Sharing(allow_other, uid, gid), kernel_options, announce)

    if foreground:
        daemon(lambda: None)
    else:
        os.makedirs(cache_dir, mode=0o700, exist_ok=True)
        run_in_background(daemon, os.path.join(cache_dir, "mount.log"))
        print_lines(filter(None, [notice]), err=True)


@click.command()
@click.argument("path", metavar="MOUNTPOINT")
@click.option("--force", is_flag=True, help="Do not wait. What is not stored is published by the next mount.")
def unmount(path: str, force: bool) -> None:
    """Store what is pending, then unmount."""
    try:
        with _interruptible():
            mountpoint.unmount(path, force)
    except StoreError as error:
        raise type(error)(f"{error}; still mounted, and nothing is lost: try again, or add --force") from error


@click.command()
@click.argument("path", metavar="MOUNTPOINT")
def flush(path: str) -> None:
    """Wait until all that was closed is in the store."""
    with _interruptible():
        control.ask(control.mountpoint_of(path) or path, "flush")


@click.command()
@click.argument("path", metavar="MOUNTPOINT")
@json_option
def status(path: str, as_json: bool) -> None:
    """Show a mount's store, pending work and errors. Exits with 4 if there are errors."""
    found = control.ask(control.mountpoint_of(path) or path, "status")
    rows = [
        ("store", f"{found['store']} at {found['endpoint']}" if found["endpoint"] else found["store"]),
        ("commit", str(found["commit"])),
        ("pending", f"{text.count(found['pending_changes'], 'change')}, {text.size(found['pending_bytes'])}"),
        *(("writing", f"runs/{name}") for name in found["being_written"]),
        ("cache", f"{text.size(found['cache_bytes'])} of {text.size(found['cache_limit'])}"),
        ("traffic", f"{text.size(found['sent_bytes'])} sent, {text.size(found['fetched_bytes'])} fetched"),
        *(("error", error) for error in found["errors"]),
    ]
    if missed := found.get("missed_delta_bytes"):
        from ckptfs.store.data.deltas import LARGER_CACHE

        rows.append(("advice", f"{text.size(missed)} could not be tried as deltas: {LARGER_CACHE}"))
    if as_json:
        print_json(found)
    else:
        print_lines(f"{key:9}{value}" for key, value in rows)
    if found["errors"]:
        raise click.exceptions.Exit(StoreError.exit_code)
