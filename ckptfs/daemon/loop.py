"""The daemon's main loop."""

import logging
import queue
import time
from collections.abc import Callable
from contextlib import suppress

from ckptfs.errors import CkptfsError

log = logging.getLogger(__name__)

_TICK = 1.0
_GATHER = 0.05  # a writer makes an event for each write
_MAX_BACKOFF = 30.0


class Loop:
    """Calls a function again and again. An exception is logged, and retried with backoff."""

    def __init__(self) -> None:
        self.wake: queue.SimpleQueue[None] = queue.SimpleQueue()  # unlike an Event, safe in a signal handler
        self.problem = ""
        self.stopped = False

    def stop(self) -> None:
        self.stopped = True
        self.wake.put(None)

    def run(self, work: Callable[[], float]) -> None:
        """Call `work` until stopped: at the time.monotonic that it gives, when woken, and every second."""
        backoff = _TICK
        while not self.stopped:
            try:
                due = work()
            except Exception as error:
                if str(error) != self.problem:
                    log.warning("%s; trying again", error, exc_info=not isinstance(error, CkptfsError | OSError))
                self.problem, until = str(error), time.monotonic() + backoff
                backoff = min(2 * backoff, _MAX_BACKOFF)
                while not self.stopped and time.monotonic() < until:
                    self._wait(until)
                continue
            if self.problem:
                log.info("working again")
            self.problem, backoff = "", _TICK
            self._wait(due)

    def _wait(self, until: float) -> None:
        with suppress(queue.Empty):
            self.wake.get(timeout=max(0, min(until - time.monotonic(), _TICK)))
            time.sleep(max(0, min(until - time.monotonic(), _GATHER)))
