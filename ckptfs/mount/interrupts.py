"""Requests that wait on a thread, and ending the wait for a caller that is dying.

The kernel lets no process end before its request is answered, and pyfuse3 passes on no interrupts.
"""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TypeVar

import trio

from ckptfs.mount.callers import CallerState, caller_of, state_of
from ckptfs.system.waiting import abandoned_when

log = logging.getLogger(__name__)

T = TypeVar("T")

_FIRST_CHECK = 0.02  # short, since an exiting process closes its files one after another
_CHECK_EVERY = 0.2
# The status 0 tells a parent that the output is saved, so such an exit waits while the upload advances. The kernel
# drops all signals to an exiting process, so that wait is bounded, well below the minute that Slurm allows.
_EXIT_STALL, _EXIT_LIMIT = 1.3, 30.0


class Abandoned(Exception):
    """The caller is dying. The call goes on without it."""


@dataclass(eq=False)
class _WaitingRequest:
    task: trio.lowlevel.Task
    began: float
    advanced: float  # when bytes last reached the store
    check_at: float
    caller: int | None = None
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    abandoned: threading.Event = field(default_factory=threading.Event)


class WaitingRequests:
    """Runs requests on threads, and stops waiting for those whose callers die. Use it on the event loop."""

    def __init__(self, threads: int, sent_bytes: Callable[[], int]) -> None:
        self._threads = trio.CapacityLimiter(threads)
        self._sent_bytes = sent_bytes
        self._waits: set[_WaitingRequest] = set()
        self._has_waits = trio.Event()

    async def run(self, call: Callable[[], T], undo: Callable[[T], object] | None = None) -> T:
        """Run `call` on a thread. If its caller dies, raise Abandoned, and give `undo` the result when it comes."""
        now = trio.current_time()
        wait, result = _WaitingRequest(trio.lowlevel.current_task(), now, now, now + _FIRST_CHECK), Future[T]()

        def work() -> T:
            with abandoned_when(wait.abandoned):
                result.set_result(call())
            return result.result()

        self._waits.add(wait)
        self._has_waits.set()
        try:
            with wait.scope:
                return await trio.to_thread.run_sync(work, limiter=self._threads, abandon_on_cancel=True)
        finally:
            self._waits.remove(wait)
        if undo:  # on a thread of its own, since it may wait too
            result.add_done_callback(
                lambda _: threading.Thread(target=undo, args=[result.result()], daemon=True).start()
            )
        raise Abandoned

    async def run_to_end(self, call: Callable[[], T]) -> T:
        """Run `call` on a thread, whatever becomes of its caller."""
        return await trio.to_thread.run_sync(call, limiter=self._threads)

    async def watch(self) -> None:
        """Check on the callers of waiting requests, until cancelled."""
        sent = self._sent_bytes()
        while True:
            if not self._waits:
                self._has_waits = trio.Event()
                await self._has_waits.wait()
                sent = self._sent_bytes()
            await trio.sleep(_FIRST_CHECK)
            now, before, sent = trio.current_time(), sent, self._sent_bytes()
            for wait in self._waits:
                wait.advanced = now if sent != before else wait.advanced
                if now >= wait.check_at and _should_abandon(wait, now):
                    wait.abandoned.set()
                    wait.scope.cancel()


def _should_abandon(wait: _WaitingRequest, now: float) -> bool:
    wait.check_at = now + _CHECK_EVERY
    if wait.caller is None:
        wait.caller = caller_of(wait.task)
    state = state_of(wait.caller)
    if state is CallerState.EXITING and (now > wait.advanced + _EXIT_STALL or now > wait.began + _EXIT_LIMIT):
        log.info("process %d exits with a file open, whose save goes on in the background", wait.caller)
        return True
    return state is CallerState.DYING
