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

from ckptfs.mount.callers import Fate, caller_of, fate_of
from ckptfs.mount.vfs.waiting import abandoned_when

log = logging.getLogger(__name__)

T = TypeVar("T")

_FIRST_LOOK = 0.02  # short, since an exiting process closes its files one after another
_LOOK_EVERY = 0.2
# The status 0 tells a parent that the output is saved, so such an exit waits while the upload advances. The kernel
# drops all signals to an exiting process, so that wait is bounded, well below the minute that Slurm allows.
_EXIT_STALL, _EXIT_LIMIT = 1.3, 30.0


class Abandoned(Exception):
    """The caller is dying. The call goes on without it."""


@dataclass(eq=False)
class _Wait:
    task: trio.lowlevel.Task
    began: float
    advanced: float  # when bytes last reached the store
    look_at: float
    caller: int | None = None
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    abandoned: threading.Event = field(default_factory=threading.Event)


class Waits:
    """Use it on the event loop, with `watch` running."""

    def __init__(self, threads: int, sent_bytes: Callable[[], int]) -> None:
        self._threads = trio.CapacityLimiter(threads)
        self._sent_bytes = sent_bytes
        self._waits: set[_Wait] = set()
        self._some = trio.Event()

    async def run(self, call: Callable[[], T], undo: Callable[[T], object] | None = None) -> T:
        """Make `call` on a thread. Raises Abandoned, and then `undo` gets the result that the kernel never saw."""
        now = trio.current_time()
        wait, result = _Wait(trio.lowlevel.current_task(), now, now, now + _FIRST_LOOK), Future[T]()

        def work() -> T:
            with abandoned_when(wait.abandoned):
                result.set_result(call())
            return result.result()

        self._waits.add(wait)
        self._some.set()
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
        return await trio.to_thread.run_sync(call, limiter=self._threads)

    async def watch(self) -> None:
        sent = self._sent_bytes()
        while True:
            if not self._waits:
                self._some = trio.Event()
                await self._some.wait()
                sent = self._sent_bytes()
            await trio.sleep(_FIRST_LOOK)
            now, before, sent = trio.current_time(), sent, self._sent_bytes()
            for wait in self._waits:
                wait.advanced = now if sent != before else wait.advanced
                if now >= wait.look_at and _is_over(wait, now):
                    wait.abandoned.set()
                    wait.scope.cancel()


def _is_over(wait: _Wait, now: float) -> bool:
    wait.look_at = now + _LOOK_EVERY
    if wait.caller is None:
        wait.caller = caller_of(wait.task)
    fate = fate_of(wait.caller)
    if fate is Fate.EXITING and (now > wait.advanced + _EXIT_STALL or now > wait.began + _EXIT_LIMIT):
        log.info("process %d exits with a file open, whose save goes on in the background", wait.caller)
        return True
    return fate is Fate.DYING
