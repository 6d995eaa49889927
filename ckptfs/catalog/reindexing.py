"""Files that an older parser indexed, which are parsed again when they are read. The store is never changed for it."""

import posixpath
from contextlib import suppress

from ckptfs.adapters import registry, versions
from ckptfs.adapters.layout import Layout
from ckptfs.catalog import file_names
from ckptfs.catalog.nodes import Contents
from ckptfs.errors import Damaged
from ckptfs.store.log.entries import Content
from ckptfs.store.store import Store

_MAX_PREFETCH = 16 << 20


def is_outdated(content: Content) -> bool:
    return versions.is_outdated(content.format, content.parser)


def needs_parsing(name: str, content: Content) -> bool:
    """Return whether only a file's index tells its format, because `content.format` is not known or may be wrong.

    Of the files that no older parser knew, only those that are named as checkpoints are worth a look.
    """
    if content.key:
        return True
    if content.format or content.truncated or not content.size or not is_outdated(content):
        return False
    name = posixpath.basename(name)
    is_piece = ".data-" in name or name.endswith(".json")  # read through another file, and of no format itself
    return not is_piece and (file_names.names_a_checkpoint(name) or file_names.suggests_a_checkpoint(name))


def is_cut_short(contents: Contents, content: Content) -> bool:
    """Return `content.truncated`, unless an older parser was wrong about that."""
    if content.truncated and content.format and is_outdated(content):
        with suppress(Damaged):
            return contents.layout(content).truncated
    return content.truncated


def reindex(store: Store, content: Content, old: Layout) -> Layout:
    """Parse a stored file again, reading little but its headers. The `old` index stands where it tells more."""
    if content.truncated and old.problem not in versions.DOUBTFUL:
        return old
    _prefetch_headers(store, content, old)
    reader = store.open(content)
    reader.will_read(0, content.size, max_ahead=0)
    new = registry.inspect(reader, likely=content.format)
    return old if old.tensors and not new.tensors else new


def _prefetch_headers(store: Store, content: Content, old: Layout) -> None:
    """Start to fetch what lies between the tensors. The parser would ask for each piece in a request of its own."""
    if not old.spans:
        return
    file = store.pieces(content)
    starts = [0, *(span.offset + span.length for span in old.spans)]
    ends = [*(span.offset for span in old.spans), content.size]
    pieces = [file.pieces[at] for gap in zip(starts, ends, strict=True) for at in file.covering(*gap)]
    if sum(piece.size for piece in pieces if piece.digest) <= _MAX_PREFETCH:
        store.chunks.prefetch(piece.digest for piece in pieces if piece.digest)
