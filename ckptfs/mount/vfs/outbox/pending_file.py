"""One version of a file on its way from the spool to the store."""

import functools
import time
from collections.abc import Callable
from contextlib import suppress

from ckptfs.adapters import registry
from ckptfs.adapters.layout import Layout
from ckptfs.adapters.sources import Slice
from ckptfs.errors import Damaged
from ckptfs.store.data.cache import Cache
from ckptfs.store.data.codec import MAX_CHUNK, SMALL
from ckptfs.store.data.pieces import PieceList
from ckptfs.store.data.provisional import ProvisionalContent
from ckptfs.store.data.upload import Upload
from ckptfs.store.log.entries import Content, Directory, Path, Piece
from ckptfs.store.store import Store
from ckptfs.writing.appending import AppendedFile
from ckptfs.writing.cutting import Cut, by_range, cut_file, ingest, new_content
from ckptfs.writing.delta_bases import Lineage, may_become_base
from ckptfs.writing.drafts.draft import Revision
from ckptfs.writing.drafts.early_upload import EarlyUpload
from ckptfs.writing.drafts.spool import SpoolFile
from ckptfs.writing.examination import Evidence, examined, open_stored
from ckptfs.writing.holding import Holder, Holders

_WORTH_ADOPTING = 4 << 20


def layout_of(revision: Revision) -> Layout:
    """Parse the file's layout. It counts as truncated if space was reserved for tensors that were never written."""
    layout = registry.inspect(revision.data, revision.likely_format)
    if any(revision.unfilled.within(span.offset, span.offset + span.length) for span in layout.spans):
        return Layout(layout.format, problem="is cut short: some tensors were never written", truncated=True)
    return layout


class PendingFile:
    def __init__(
        self,
        revision: Revision,
        layout: Layout,
        content: Content,
        early: EarlyUpload | None = None,
        holder: Holder | None = None,
    ) -> None:
        self.revision = revision
        self.layout = layout
        self.content = ProvisionalContent(
            content.id, content.size, content.format, content.truncated, parser=content.parser
        )
        self.spooled = sum(
            end - start for start, end, backing in revision.data.ranges if isinstance(backing, SpoolFile)
        )
        self.upload: Upload | None = None  # the one that has the chunks of `content`
        self.is_large = content.size >= MAX_CHUNK and not revision.appended
        self._early = early
        self._holder = holder
        self._known: dict[tuple[int, int], Piece] = {}  # the pieces that were hashed already
        self._merged: tuple[bytes, Content, Upload] | None = None

    def send(self, store: Store, lineage: Lineage, path: Path, runs: Callable[[], Directory], holders: Holders) -> None:
        """Upload the file's chunks before the commit is built, so that a long upload can commit a hold meanwhile."""
        holder = self._holder = self._holder or (holders.new() if self.is_large else None)
        if holder:
            holder.wait()
        self.stage(store, lineage, path, store.upload(), runs).finish()
        if holder:
            holder.wait()

    def stage(
        self, store: Store, lineage: Lineage, path: Path, upload: Upload, runs: Callable[[], Directory]
    ) -> Upload:
        """Add the file's chunks to `upload`, unless it has an upload of its own. Return the upload that has them.

        `runs` gives the tree that the file is put into.
        """
        if self.upload is None or self.upload.error:
            early, self._early = self._early, None
            data = self.revision.data
            if early:
                self._known = early.pieces()
            if self._holder:
                upload = early.upload if early and not early.upload.error else self._holder.upload()
            known = self._unchanged(store) | data.sent_pieces() | self._known

            def find(cut: Cut) -> Piece | None:
                hole = not data.ranges.within(cut.offset, cut.offset + cut.length)
                return Piece(cut.length) if hole else known.get((cut.offset, cut.length))

            bases, growing = lineage.bases(path), self.revision.appended
            content, pieces = ingest(upload, data, self.layout, self.content, find, bases, growing)
            evidence = Evidence(pieces, upload.peaks, functools.partial(self._was_finite, store))
            open_other = functools.partial(open_stored, lineage.contents, runs)
            store.provisional.fill(self.content, examined(content, path, data, self.layout, evidence, open_other))
            self.upload, self._known = upload, by_range(pieces) if self._holder else {}
            self._cache(store.cache, path, pieces, upload)  # while the last packs are on their way
        return self.upload

    def salvage(self) -> None:
        """Hold what the collector has left of an upload that could not be committed, so that only the rest is sent."""
        upload, self.upload = self.upload, None
        if self._holder and upload:
            self._holder.secure(upload)

    def stage_after(self, store: Store, current: Content, upload: Upload) -> tuple[Content, Upload]:
        """Upload `current` followed by the bytes appended here, for when another machine changed the file first."""
        if self._merged is None or self._merged[0] != current.id or self._merged[2].error:
            data, previous = self.revision.data, self.revision.previous
            start = previous.size if previous else 0
            both = AppendedFile(store, current, Slice(data, start, data.size - start))
            content, _ = ingest(upload, both, Layout(), new_content(both.size, Layout()), both.known, growing=True)
            self._merged = (current.id, content, upload)
        return self._merged[1:]

    def unstage(self) -> None:
        """Forget the uploads, so that the next `stage` starts again."""
        self.upload = self._merged = None

    def _cache(self, cache: Cache, path: Path, pieces: PieceList, upload: Upload) -> None:
        """Turn the spooled bytes into cached chunks, so that this machine need not download what it just wrote."""
        found: dict[SpoolFile, list[tuple[bytes, int, int]]] = {}
        for (start, size), piece in by_range(pieces).items():
            if piece.digest and piece.digest not in cache:
                match self.revision.data.ranges.within(start, start + size):
                    case [(left, right, SpoolFile() as file)] if right - left == size:
                        found.setdefault(file, []).append((piece.digest, start, size))
        for file, chunks in found.items():
            if sum(size for _, _, size in chunks) >= max(_WORTH_ADOPTING, self.spooled // 2):
                if not cache.adopt(file.path, chunks, upload.spare_since):
                    self._cache_bases(cache, path, file, chunks, upload)
            else:
                for digest, start, size in chunks:
                    cache.put({digest: file.read(start, size)}, upload.spare_since)

    def _cache_bases(
        self, cache: Cache, path: Path, file: SpoolFile, chunks: list[tuple[bytes, int, int]], upload: Upload
    ) -> None:
        """Of a file that is too large for the cache, copy as much as fits of what the next step's deltas can use."""
        cuts = cut_file(self.revision.data.size, self.layout.spans)
        wanted = {cut.offset for cut in cuts if cut.length >= SMALL and may_become_base(path, cut)}
        spare_since = min(upload.spare_since, time.time())
        for digest, start, size in chunks:
            if start in wanted and digest not in upload.deltas:
                cache.put({digest: file.read(start, size)}, spare_since)
                if digest not in cache:
                    return

    def _was_finite(self, store: Store, start: int, end: int) -> bool:
        """Whether the range is as in a stored checkpoint in which it was finite, so that it need not be fetched."""
        previous = self.revision.previous and store.provisional.resolve(self.revision.previous)
        if not (previous and previous.layout) or previous.truncated or end > previous.size:
            return False
        was_not = any(run.offset < end and start < run.offset + run.length for run in previous.not_finite)
        return not was_not and not self.revision.changed.within(start, end)

    def _unchanged(self, store: Store) -> dict[tuple[int, int], Piece]:
        """The pieces of the previous version that no write has touched."""
        previous, changed = self.revision.previous, self.revision.changed
        if previous is None or not store.provisional.resolve(previous).pieces or changed.covers(0, previous.size):
            return {}
        with suppress(Damaged):
            pieces = by_range(store.pieces(previous))
            return {where: piece for where, piece in pieces.items() if not changed.within(where[0], sum(where))}
        return {}
