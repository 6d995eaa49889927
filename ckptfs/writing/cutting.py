"""Splits a file into chunks at its tensors' boundaries, and uploads the chunks that the store does not have yet."""

import functools
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import NamedTuple

from ckptfs.adapters.layout import OPTIMIZER, Layout, Source, Span, Stream
from ckptfs.adapters.versions import PARSER_VERSION
from ckptfs.errors import Damaged
from ckptfs.store.data.codec import MAX_CHUNK, SMALL
from ckptfs.store.data.deltas import NO_CANDIDATES, Candidates
from ckptfs.store.data.pieces import PieceList
from ckptfs.store.data.upload import Upload
from ckptfs.store.log import records
from ckptfs.store.log.entries import Content, Piece

_MAX_DIRECT = 8  # a file with more pieces stores their list in chunks, and not in the commit
_MAX_LITERAL = 512
_MIN_TAIL = 4096


class Cut(NamedTuple):
    """A range of a file that becomes one piece."""

    offset: int
    length: int
    width: int = 1
    key: tuple[str, int, int] = ("", 0, 0)  # matches it across steps: its span's key, and its range in the span


Known = Callable[[Cut], Piece | None]
Bases = Callable[[Cut], Candidates]


def nothing_known(cut: Cut) -> None:
    return None


def known_from(pieces: Mapping[tuple[int, int], Piece]) -> Known:
    """Look cuts up by offset and length."""
    return lambda cut: pieces.get((cut.offset, cut.length))


def new_content(size: int, layout: Layout) -> Content:
    """Return a new version with no pieces yet, to pass to `ingest`."""
    return Content(secrets.token_bytes(12), size, layout.format, layout.truncated, parser=PARSER_VERSION)


def cut_span(span: Span) -> Iterator[Cut]:
    """Split a tensor's bytes into cuts no longer than a chunk."""
    for start in range(0, span.length, MAX_CHUNK):
        length = min(MAX_CHUNK, span.length - start)
        yield Cut(span.offset + start, length, span.width, (span.key, start, length))


def cut_gap(start: int, end: int) -> Iterator[Cut]:
    """Split the bytes between tensors, such as a header, into cuts no longer than a chunk."""
    for offset in range(start, end, MAX_CHUNK):
        length = min(MAX_CHUNK, end - offset)
        yield Cut(offset, length, key=("", offset, length))


def cut_file(size: int, spans: Iterable[Span], growing: bool = False) -> Iterator[Cut]:
    """Return cuts that cover the file exactly. Spans that overlap or lie outside the file are ignored."""
    position = 0
    for span in spans:
        if position <= span.offset <= span.offset + span.length <= size:
            yield from cut_gap(position, span.offset)
            yield from cut_span(span)
            position = span.offset + span.length
    while growing and size - position >= _MIN_TAIL:
        # Cut a log at powers of two, so that its cuts stay the same as it grows and no byte is sent many times.
        length = min(MAX_CHUNK, 1 << ((size - position).bit_length() - 1))
        yield Cut(position, length)
        position += length
    yield from cut_gap(position, size)


def send_cut(upload: Upload, source: Stream, cut: Cut, bases: Bases, keep: bool = False) -> Piece | Future[Piece]:
    """Add one cut to `upload`: a small one at once, a large one on another thread."""
    measure = bool(cut.width > 1 or cut.key[0]) and not cut.key[0].startswith(f"{OPTIMIZER}/")  # it may be a weight's
    if cut.length < SMALL:
        return upload.add(_read(source, cut), cut.width, measure=measure)
    return upload.add_later(functools.partial(_read, source, cut), cut.width, bases(cut), keep, measure)


def ingest(
    upload: Upload,
    source: Source,
    layout: Layout,
    content: Content,
    known: Known = nothing_known,
    bases: Bases = lambda cut: NO_CANDIDATES,
    growing: bool = False,
    keep: Callable[[Cut], bool] = lambda cut: False,
) -> tuple[Content, PieceList]:
    """Add a file to `upload`. Return a copy of `content` that names its chunks, and the pieces of its bytes.

    `known` gives the pieces that need not be read, and `keep` says which to put into the cache.
    """
    cuts = list(cut_file(source.size, layout.spans, growing))
    indirect = len(cuts) > _MAX_DIRECT
    started: list[Piece | Future[Piece]] = []
    for cut in cuts:
        piece = known(cut)
        if piece and (upload.reuse(piece.digest) if piece.digest else indirect or not piece.literal):
            started.append(piece)
        elif indirect and is_literal(cut):
            started.append(Piece(cut.length, literal=_read(source, cut)))
        elif growing and cut.length < MAX_CHUNK:  # the next append will read it again
            started.append(upload.add(_read(source, cut), keep=True))
        else:
            started.append(send_cut(upload, source, cut, bases, keep(cut)))
    pieces = tuple(piece.result() if isinstance(piece, Future) else piece for piece in started)
    index = _add_blob(upload, layout) if layout.format else ()
    listed = _add_blob(upload, pieces) if indirect else pieces
    stored = Content(
        content.id, content.size, content.format, content.truncated, listed, indirect, index, parser=content.parser
    )
    return stored, PieceList(pieces)


def is_literal(cut: Cut) -> bool:
    """Return whether a cut is so small that its bytes go into the file's list of pieces instead of a chunk."""
    return cut.length <= _MAX_LITERAL


def by_range(found: PieceList) -> dict[tuple[int, int], Piece]:
    """Index a file's pieces by (offset, size)."""
    return {(start, piece.size): piece for start, piece in zip(found.starts, found.pieces, strict=False)}


def _read(source: Stream, cut: Cut) -> bytes:
    data = source.read(cut.offset, cut.length)
    if len(data) != cut.length:
        raise Damaged("a file grew shorter while it was being stored")
    return data


def _add_blob(upload: Upload, value: object) -> tuple[Piece, ...]:
    """Serialize a tensor index or a list of pieces, and add it to `upload`."""
    data = records.dump(value)
    return tuple(upload.add(data[cut.offset :][: cut.length], keep=True) for cut in cut_gap(0, len(data)))
