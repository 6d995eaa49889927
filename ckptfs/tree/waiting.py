"""Lets an event loop call the tree directly, and move to a thread only the calls that have to wait."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class WouldWait(Exception):
    """The call has changed nothing. Make it again from a thread that may wait."""


class _Thread(threading.local):
    may_wait = True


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
