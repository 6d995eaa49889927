"""Putting the daemon in the background, with the command's exit telling whether it came up."""

import json
import os
import signal
import sys
from collections.abc import Callable

from ckptfs import errors
from ckptfs.errors import CkptfsError, MountError


def run_in_background(daemon: Callable[[Callable[[], None]], None], log_path: str) -> None:
    """Return when `daemon`, in a process of its own, calls its argument. What it raises before that is raised here."""
    reading, writing = os.pipe()
    log = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    if os.fork():
        os.close(writing)
        with open(reading) as pipe:
            said = pipe.readline()
        kind, message = json.loads(said) if said else (MountError.__name__, f"the daemon died: see {log_path}")
        if kind:
            raise getattr(errors, kind)(message)
        return

    def tell(kind: str = "", message: str = "") -> None:
        try:
            os.write(writing, json.dumps([kind, message]).encode() + b"\n")
        except BrokenPipeError:
            if not kind:  # the command was interrupted, so nobody expects a mount
                os.kill(os.getpid(), signal.SIGTERM)

    os.setsid()
    os.close(reading)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log, 1)
    os.dup2(log, 2)
    try:
        daemon(tell)
    except CkptfsError as error:
        print(f"ckptfs: {error}", file=sys.stderr, flush=True)
        tell(type(error).__name__, str(error))
        sys.exit(error.exit_code)
    sys.exit(0)
