"""Defers a SIGTERM. Python lets only the main thread do that."""

import os
import signal
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any


class Sigterm:
    def __init__(self) -> None:
        self.received = False
        self._before: Any = None
        self._owner: tuple[FrameType, Callable[[], object]] | None = None

    def catch(self) -> None:
        self.received, self._pid = False, os.getpid()
        if threading.current_thread() is threading.main_thread():
            self._before = signal.signal(signal.SIGTERM, self._handle) or signal.SIG_DFL

    def defer_only_within(self, call: FrameType, finish: Callable[[], object]) -> None:
        """For an owner that is not told when `call` fails. After that, a SIGTERM runs `finish` and takes its course."""
        self._owner = call, finish

    def release(self) -> None:
        self._owner = None
        if self._before is not None:
            signal.signal(signal.SIGTERM, self._before)
            self._before = None

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # a forked worker, which its pool ends in this way
            self.release()
            signal.raise_signal(number)
            return
        if self._owner and all(each is not self._owner[0] for each, _ in traceback.walk_stack(frame)):
            try:
                self._owner[1]()
            finally:
                self.release()
                signal.raise_signal(number)
            return
        self.received = True
