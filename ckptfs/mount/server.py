"""The mount daemon, from mounting to its last commit."""

import gc
import logging
import os
import resource
import signal
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from urllib.parse import quote

import pyfuse3
import trio

from ckptfs import control
from ckptfs.adapters import registry
from ckptfs.errors import MountError
from ckptfs.mount.control_folder import control_folder
from ckptfs.mount.requests import MAX_REQUESTS, Operations
from ckptfs.mount.sharing import Sharing
from ckptfs.mount.vfs.filesystem import Filesystem
from ckptfs.store.data import codec
from ckptfs.system.allocator import tune_allocator
from ckptfs.system.waiting import no_waiting

log = logging.getLogger(__name__)

_READ_AHEAD_KB = 2048


def tune_process() -> None:
    """Set the process's limit of open files, its name and its allocator. Call it before any thread starts."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with open("/proc/self/comm", "w") as name:
        name.write("ckptfs")
    tune_allocator()


def serve(
    filesystem: Filesystem, mountpoint: str, sharing: Sharing, kernel_options: Iterable[str], ready: Callable[[], None]
) -> None:
    """Serve until unmounted or signalled, then store what is pending. Raises if that fails."""
    filesystem.add_hidden(control.CONTROL, control_folder(filesystem))
    operations = Operations(filesystem, sharing)
    try:
        _mount(filesystem, operations, mountpoint, {*sharing.mount_options, *kernel_options})
        try:
            filesystem.start()
            trio.run(_run, filesystem, operations, mountpoint, ready)
        finally:
            pyfuse3.close()
        filesystem.flush()
    finally:
        filesystem.close()


def _mount(filesystem: Filesystem, operations: Operations, mountpoint: str, options: set[str]) -> None:
    name = quote(os.fsencode(filesystem.url), safe="/:")  # pyfuse3 takes only ASCII options
    options = {f"fsname={name}", "subtype=ckptfs", *options}
    if filesystem.options.read_only:
        options.add("ro")
    # libfuse and fusermount3 give their reasons only on the standard error.
    with tempfile.TemporaryFile("w+", errors="replace") as messages:
        stderr = os.dup(2)
        os.dup2(messages.fileno(), 2)
        try:
            pyfuse3.init(operations, mountpoint, options)
        except RuntimeError as error:
            messages.seek(0)
            reason = " ".join(messages.read().split())
            hint = "; in a container, add --cap-add SYS_ADMIN" if "not permitted" in reason else ""
            raise MountError(f"cannot mount on {mountpoint}: {reason}{hint}") from error
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)


async def _run(filesystem: Filesystem, operations: Operations, mountpoint: str, ready: Callable[[], None]) -> None:
    async def announce() -> None:
        await trio.to_thread.run_sync(_widen_read_ahead, mountpoint)
        log.info("mounted %s on %s", filesystem.url, mountpoint)
        ready()
        for load in (registry.all_adapters, codec.blosc):  # or the first save or load would wait for their import
            with suppress(OSError, ImportError):  # as with no descriptor left: its first user tries again
                await trio.to_thread.run_sync(load)
        gc.freeze()  # or the first collection would go through all that was imported

    async def stop_on_signal() -> None:
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
            await anext(signals)
            pyfuse3.terminate()
            await trio.sleep_forever()

    with no_waiting():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(stop_on_signal)
            nursery.start_soon(announce)
            nursery.start_soon(operations.waits.watch)
            await pyfuse3.main(max_tasks=MAX_REQUESTS)
            nursery.cancel_scope.cancel()


def _widen_read_ahead(mountpoint: str) -> None:
    """Raise the kernel's read-ahead from its default of 128 KiB. Only root can."""
    with suppress(OSError):
        device = os.stat(mountpoint).st_dev  # returns after the kernel's own setting is made
        with open(f"/sys/class/bdi/{os.major(device)}:{os.minor(device)}/read_ahead_kb", "w") as setting:
            setting.write(str(_READ_AHEAD_KB))
