"""Puts off a SIGTERM. Python lets only the main thread do that."""

import os
import signal
import threading
from types import FrameType
from typing import Any


class Sigterm:
    def __init__(self) -> None:
        self.received = False
        self._before: Any = None

    def catch(self) -> None:
        self.received, self._pid = False, os.getpid()
        if threading.current_thread() is threading.main_thread():
            self._before = signal.signal(signal.SIGTERM, self._handle) or signal.SIG_DFL

    def release(self) -> None:
        if self._before is not None:
            signal.signal(signal.SIGTERM, self._before)
            self._before = None

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # a forked worker, which its pool ends in this way
            self.release()
            signal.raise_signal(number)
            return
        self.received = True
