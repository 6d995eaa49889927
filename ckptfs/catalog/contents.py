"""The bytes and the tensor index of any version of a file, stored or still on its way."""

import bisect
import functools
import shlex
import time
from collections.abc import Mapping, Sequence

from ckptfs.adapters import registry
from ckptfs.adapters.layout import Layout, Source, Span
from ckptfs.adapters.versions import PARSER_VERSION
from ckptfs.catalog import reindexing
from ckptfs.errors import CkptfsError, Damaged
from ckptfs.store.data.file_reader import FileReader
from ckptfs.store.data.pieces import read_blob
from ckptfs.store.external.blocks import HeaderSource
from ckptfs.store.log import records, settings
from ckptfs.store.log.entries import Content
from ckptfs.store.store import Store
from ckptfs.system.memo import Memo

_CACHED_TENSORS = 120_000
_SWEEP = 3  # this many tensors in quick succession mean that more will follow
_PAUSE = 1.0
_UNKNOWN_TENSOR = 1 << 20


class StoredContents:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.unpublished: dict[bytes, tuple[Source, Layout]] = {}  # by Content.id
        self._layouts = Memo(_CACHED_TENSORS)
        self._readers = Memo(16)

    def open_whole(self, content: Content) -> Source:
        """For a user who reads the file as it was saved."""
        local = self.unpublished.get(content.id)
        return local[0] if local else self.store.open(content)

    def open(self, content: Content) -> Source:
        """For a user who reads tensors out of the file."""
        if content.id in self.unpublished:
            return self.open_whole(content)

        def reader() -> _TensorReader:
            spans = self.layout(content).spans if content.format or content.key else ()
            return _TensorReader(self.store, content, spans)

        return self._readers.get(content.id, reader, lambda _: 1)

    def layout(self, content: Content) -> Layout:
        """Return a file's index as today's parsers give it."""
        if content.id in self.unpublished or not (content.key or (content.size and reindexing.is_outdated(content))):
            return self.stored_layout(content)
        return self._layouts.get(("parsed", content.id), functools.partial(self._parsed, content), _weight)

    def stored_layout(self, content: Content) -> Layout:
        """Return the index that was stored with a file. The file's chunks were cut at these spans."""
        if local := self.unpublished.get(content.id):
            return local[1]
        content = self.store.provisional.resolve(content)
        if not content.layout:
            return Layout()
        return self._layouts.get(content.id, functools.partial(self._load, content), _weight)

    def lost_commits(self) -> CkptfsError | None:
        return self.store.log.problem

    def step_patterns(self) -> Mapping[str, str]:
        return settings.step_patterns(self.store.log.state.settings)

    def command(self, name: str, *arguments: str) -> str:
        backend = self.store.backend
        endpoint = ("--endpoint-url", backend.endpoint) if backend.endpoint else ()
        guard = ("--",) if arguments and arguments[0].startswith("-") else ()
        return shlex.join(("ckptfs", name, *endpoint, *guard, backend.url, *arguments))

    def is_damaged(self, content: Content) -> bool:
        return content.id not in self.unpublished and self.store.is_damaged(content)

    def _load(self, content: Content) -> Layout:
        return records.load(read_blob(self.store.chunks, content.layout), Layout) if content.layout else Layout()

    def _parsed(self, content: Content) -> Layout:
        """Parse an external object, or a file with an outdated index. The result is kept in the disk cache."""
        blocks, name = self.store.external_blocks, b"layout %d " % PARSER_VERSION + content.id
        if not (kept := blocks.recall(name)):
            if content.key:
                layout = registry.inspect(HeaderSource(blocks, content))
            else:
                old = self._load(content := self.store.provisional.resolve(content))
                try:
                    layout = reindexing.reindex(self.store, content, old)
                except Damaged:  # the old index still finds the tensors that are sound
                    return old
            blocks.remember(name, kept := records.dump(layout))
        return records.load(kept, Layout)  # so that its values have the types that stored ones have


def _weight(layout: Layout) -> int:
    return len(layout.tensors) + 10


class _TensorReader:
    """Reads ahead to the end of the tensor and no further, until it sees tensor after tensor being read."""

    def __init__(self, store: Store, content: Content, spans: Sequence[Span]) -> None:
        self.size = content.size
        self._open = functools.partial(store.open, content)
        self._spans = spans
        self._pass: tuple[FileReader, set[int]] = (self._open(), set())
        self._last_read = time.monotonic()

    def read(self, offset: int, length: int) -> bytes:
        if time.monotonic() - self._last_read > _PAUSE:
            self._pass = (self._open(), set())
        reader, touched = self._pass
        if len(touched) < _SWEEP:
            tensor, start, end = self._range_at(offset, length)
            touched.update(tensor)
            if len(touched) < _SWEEP:
                reader.will_read(start, end)
            else:
                reader.may_read_anything()
        try:
            return reader.read(offset, length)
        finally:
            self._last_read = time.monotonic()

    def _range_at(self, offset: int, length: int) -> tuple[list[int], int, int]:
        """Return the offset of the tensor that a read is in, if any, and the range that its caller is sure to read."""
        number = bisect.bisect_right(self._spans, offset, key=lambda span: span.offset + span.length)
        if number == len(self._spans):  # as in a TensorFlow data file, whose tensors only its index knows
            return [offset - offset % _UNKNOWN_TENSOR], offset, offset + length
        span = self._spans[number]
        if offset < span.offset:  # a header
            return [], 0, max(span.offset, offset + length)
        return [span.offset], span.offset, span.offset + span.length
