"""Lets an event loop call the tree directly, and move to a thread only the calls that have to wait."""

import errno
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class WouldWait(Exception):
    """The call has changed nothing. Make it again from a thread that may wait."""


class _Thread(threading.local):
    may_wait = True
    abandoned: threading.Event | None = None


_thread = _Thread()


@contextmanager
def no_waiting() -> Iterator[None]:
    _thread.may_wait = False
    try:
        yield
    finally:
        _thread.may_wait = True


def about_to_wait() -> None:
    """Call this before anything slow, and before any change that repeating the call would make twice."""
    if not _thread.may_wait:
        raise WouldWait


@contextmanager
def abandoned_when(event: threading.Event) -> Iterator[None]:
    _thread.abandoned = event
    try:
        yield
    finally:
        _thread.abandoned = None


def stop_if_abandoned() -> None:
    """Call this between a wait and a change: once a caller has died, its change could overwrite a later one."""
    if _thread.abandoned and _thread.abandoned.is_set():
        raise InterruptedError(errno.EINTR, "the caller has died")
