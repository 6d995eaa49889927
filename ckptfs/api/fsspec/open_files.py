"""The file objects that `ckptfs://` opens."""

import functools
import io
import logging
import os
import sys
from typing import Any

from ckptfs.adapters import registry
from ckptfs.adapters.sources import SourceFile
from ckptfs.api.connection import Connection
from ckptfs.api.fsspec.scratch_file import ScratchFile, StoreFile
from ckptfs.store.log.entries import Content
from ckptfs.writing.drafts.draft import FrozenDraft

log = logging.getLogger(__name__)


class BufferedFileReader(io.BufferedReader):
    def __init__(self, connection: Connection, content: Content) -> None:
        super().__init__(SourceFile(_StoredFile(connection, content)))
        self.size = content.size


class _StoredFile:
    """Reads through this process's own connection, since a forked child lacks the threads of its parent's."""

    def __init__(self, connection: Connection, content: Content) -> None:
        self.size = content.size
        self._open = functools.cache(lambda pid: connection.saver.contents.open_whole(content))

    def read(self, offset: int, length: int) -> bytes:
        return self._open(os.getpid()).read(offset, length)


class FileWriter(io.BufferedWriter):
    """Stores a file when it is closed: writers seek back, and the layout is known only then."""

    def __init__(self, scratch: ScratchFile, start: int, store: StoreFile, autocommit: bool, is_log: bool) -> None:
        """A file that `is_log` is stored even if an exception closes it, unless its bytes are a checkpoint's."""
        super().__init__(scratch)
        self._scratch, self._store, self._autocommit, self._pid = scratch, store, autocommit, os.getpid()
        self._handled, self._is_log = sys.exc_info()[1], is_log
        self._is_discarded = False
        self._finished: FrozenDraft | None = None
        self.seek(self.truncate(start))  # a hole stands for what is appended to

    def close(self) -> None:
        if self.closed:
            return
        # `fsspec.open` closes its file without passing on the exception that ends its block.
        has_failed = sys.exc_info()[1] not in (None, self._handled)
        try:
            if not self._is_discarded:
                self.flush()
                source = self._scratch.contents()
                if not has_failed or (self._is_log and not registry.inspect(source).format):
                    self._finished = source
        finally:
            self._scratch.close()  # and not through the buffer, which would try a failed write again
            if not self._finished:
                self._scratch.abandon()
        if self._autocommit:
            self.commit()

    def commit(self) -> None:
        self.close()
        source, self._finished = self._finished, None
        if source and self._pid == os.getpid():
            self._scratch.save(source, self._store)
        elif self._scratch.failure and not self._is_discarded:
            raise OSError(*self._scratch.failure.args)

    def discard(self) -> None:
        self._is_discarded, self._finished = True, None
        self._scratch.abandon()

    def __exit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        if kind:
            self.discard()
        self.close()

    def __del__(self) -> None:
        if not (self.closed or self._is_discarded) and self._pid == os.getpid():
            log.warning("a file of ckptfs:// was never closed, so it is not stored")
        self.discard()
        self.close()
