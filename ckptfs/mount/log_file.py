"""The log of a daemon in the background, which is made again if it is removed."""

import os
import threading
import time
from contextlib import suppress

_CHECK_SECONDS = 0.5


class LogFile:
    """Takes the standard output and error, so that it also gets what libfuse and a crash print."""

    def __init__(self, path: str) -> None:
        self._path = os.path.abspath(path)
        self._fd = self._open()
        self._lock = threading.Lock()
        self._size_when_seen = os.fstat(self._fd).st_size

    def redirect_output(self) -> None:
        os.dup2(self._fd, 1)
        os.dup2(self._fd, 2)

    def watch(self) -> None:
        """Start a thread that restores the file after its removal."""
        threading.Thread(target=self._watch, name="log", daemon=True).start()

    def restore(self) -> None:
        """If the file is gone, make it and its directory again, with the lines that were written since it was seen."""
        with self._lock, suppress(OSError):  # on a failing disk, the next check tries again
            if self._is_in_place():
                return
            os.makedirs(os.path.dirname(self._path), mode=0o700, exist_ok=True)
            old, start, self._fd, self._size_when_seen = self._fd, self._size_when_seen, self._open(), 0
            self.redirect_output()
            with open(old, "rb") as file:
                if not os.fstat(old).st_nlink:  # a file that was only renamed still has them
                    file.seek(start)
                    os.write(self._fd, file.read())

    def _watch(self) -> None:
        while True:
            time.sleep(_CHECK_SECONDS)
            if not self._is_in_place():
                time.sleep(_CHECK_SECONDS)  # or a new file could fail the `rm -r` that is still at work
                self.restore()

    def _is_in_place(self) -> bool:
        with suppress(OSError):
            opened = os.fstat(self._fd)
            if os.path.samestat(opened, os.stat(self._path)):
                self._size_when_seen = opened.st_size
                return True
        return False

    def _open(self) -> int:
        return os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
