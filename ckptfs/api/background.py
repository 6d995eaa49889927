"""Work on another thread, which the interpreter waits for before it exits."""

import logging
import os
import threading
import weakref
from collections.abc import Callable

log = logging.getLogger(__name__)


class Background:
    """One job at a time, whose error is kept for whoever waits."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._done = threading.Event()  # not Thread.join, which a KeyboardInterrupt can leave thinking it has ended
        self._done.set()
        self._error: BaseException | None = None
        # For a `with` block that is never left. By the time of `atexit`, thread pools refuse work.
        threading._register_atexit(_wait_at_exit, weakref.ref(self))  # type: ignore[attr-defined]

    @property
    def running(self) -> bool:
        return not self._done.is_set()

    @property
    def failed(self) -> bool:
        return self._error is not None

    def start(self, job: Callable[[], object]) -> None:
        def run() -> None:
            try:
                job()
            except BaseException as error:
                self._error = error
            finally:
                self._done.set()

        self._pid = os.getpid()
        self._done.clear()
        try:
            threading.Thread(target=run, name="ckptfs", daemon=False).start()
        except RuntimeError:  # no thread is to be had, and `wait` must not wait for one
            self._done.set()
            raise

    def wait(self) -> None:
        if self._pid != os.getpid():  # the job's thread is in the parent
            return
        self._done.wait()
        error, self._error = self._error, None
        if error:
            raise error


def _wait_at_exit(reference: "weakref.ref[Background]") -> None:
    if background := reference():
        try:
            background.wait()
        except Exception as error:
            log.error("the last checkpoint was not stored: %s", error)
