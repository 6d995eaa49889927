"""Runs calls on the event loop, and moves to a thread only those that have to wait.

A call that must wait raises `WouldWait` there, and is replayed from its start. So it must have changed nothing: code
that changes state calls `about_to_change`, and a wait after that is a fault. A request that needs to change something
and then wait goes on in a new step, and only that step is replayed.

Updating a cache is no change. That includes matching the inode table with the current tree.
"""

import errno
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")


class WouldWait(Exception):
    """The request cannot go on without waiting. To finish it, call `step` on a thread."""

    step: Callable[[], Any]  # set by the innermost `run_step`


class WaitAfterChange(AssertionError):
    """A fault in ckptfs: a step changed something and then had to wait, so a replay would make the change twice."""


class _ThreadState(threading.local):
    may_wait = True
    has_changed = False  # in the current step
    abandoned: threading.Event | None = None


_thread = _ThreadState()


@contextmanager
def no_waiting() -> Iterator[None]:
    """Mark this thread as the event loop."""
    _thread.may_wait = False
    try:
        yield
    finally:
        _thread.may_wait = True


def run_step(step: Callable[[], T]) -> T:
    """Run a request, or the rest of one, as the unit that is replayed. Its caller must have nothing left to do."""
    _thread.has_changed = False
    try:
        return step()
    except WouldWait as wait:
        if not hasattr(wait, "step"):
            wait.step = step
        raise
    finally:
        _thread.has_changed = True  # so that the step around this one cannot be replayed


def about_to_change() -> None:
    """Call this before changing an inode's holds or name, a handle, a draft or the queue."""
    _thread.has_changed = True


def about_to_wait() -> None:
    """Call this before anything slow. On the event loop it raises WouldWait, or after a change, WaitAfterChange."""
    if not _thread.may_wait:
        if _thread.has_changed:
            raise WaitAfterChange("a request changed the filesystem and then had to wait")
        raise WouldWait


@contextmanager
def abandoned_when(event: threading.Event) -> Iterator[None]:
    """Have `stop_if_abandoned` raise on this thread once `event` is set."""
    _thread.abandoned = event
    try:
        yield
    finally:
        _thread.abandoned = None


def stop_if_abandoned() -> None:
    """Call this between a wait and a change: once a caller has died, its change could overwrite a later one."""
    if _thread.abandoned and _thread.abandoned.is_set():
        raise InterruptedError(errno.EINTR, "the caller has died")
