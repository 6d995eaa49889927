"""Putting the daemon in the background, with the command's exit telling whether it came up."""

import json
import os
import signal
import sys
from collections.abc import Callable

from ckptfs import errors
from ckptfs.errors import CkptfsError, MountError
from ckptfs.mount.log_file import LogFile


def run_in_background(daemon: Callable[[Callable[[], None]], None], log_path: str) -> None:
    """Run `daemon` in a new process, and return when it calls its argument. An error before that is raised here."""
    reading, writing = os.pipe()
    log = LogFile(log_path)
    if os.fork():
        os.close(writing)
        with open(reading) as pipe:
            report = pipe.readline()
        kind, message = json.loads(report) if report else (MountError.__name__, f"the daemon died: see {log_path}")
        if kind:
            raise getattr(errors, kind)(message)
        return

    def tell_parent(kind: str = "", message: str = "") -> None:
        try:
            os.write(writing, json.dumps([kind, message]).encode() + b"\n")
        except BrokenPipeError:
            if not kind:  # the command was interrupted, so nobody expects a mount
                os.kill(os.getpid(), signal.SIGTERM)

    def ready() -> None:
        log.watch()  # no sooner, since the daemon tunes its allocator before any thread starts
        tell_parent()

    os.setsid()
    os.close(reading)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    log.redirect_output()
    try:
        daemon(ready)
    except CkptfsError as error:
        print(f"ckptfs: {error}", file=sys.stderr, flush=True)
        tell_parent(type(error).__name__, str(error))
        log.restore()
        sys.exit(error.exit_code)
    sys.exit(0)
