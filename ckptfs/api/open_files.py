"""The files that `ckptfs://` opens."""

import io
import os
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from ckptfs.adapters import registry
from ckptfs.adapters.sources import FileSource, SourceFile
from ckptfs.api.connection import Connection
from ckptfs.store.entries import Content


class Reading(io.BufferedReader):
    def __init__(self, connection: Connection, content: Content) -> None:
        super().__init__(SourceFile(connection.saver.contents.open_whole(content)))
        self.size = content.size
        self._connection = connection  # the store is closed when nothing holds this


class Writing(io.BufferedWriter):
    """Spools to the cache's disk, since writers seek back and the tensors' places are known only at the end."""

    def __init__(
        self, directory: str, start: int, store: Callable[[FileSource], None], autocommit: bool, is_log: bool
    ) -> None:
        """What `is_log` is stored even if an exception closes it, unless its bytes are a checkpoint's."""
        descriptor, path = tempfile.mkstemp(dir=directory)
        super().__init__(io.FileIO(descriptor, "w"))
        self._source: FileSource | None = FileSource(path)
        os.unlink(path)
        self.seek(self.truncate(start))  # a hole stands for what is appended to
        self._handled, self._is_log = sys.exc_info()[1], is_log
        self._store, self._autocommit, self._pid = store, autocommit, os.getpid()

    def close(self) -> None:
        if self.closed:
            return
        try:
            self.flush()
            if self._source:
                self._source.size = os.fstat(self.fileno()).st_size
                # `fsspec.open` closes its file without passing on the exception that ends its block.
                has_failed = sys.exc_info()[1] not in (None, self._handled)
                if has_failed and (not self._is_log or registry.inspect(self._source).format):
                    self.discard()
        except OSError:
            self.discard()
            raise
        finally:
            super().close()
        if self._autocommit:
            self.commit()

    def commit(self) -> None:
        self.close()
        source, self._source = self._source, None
        if source and self._pid == os.getpid():
            self._store(source)

    def discard(self) -> None:
        self._source = None

    def __exit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        if kind:
            self.discard()
        self.close()

    def __del__(self) -> None:
        self.discard()
        self.close()
