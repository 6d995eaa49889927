"""Appending to a stored file without sending its earlier bytes again."""

import functools

from ckptfs.adapters.layout import Source
from ckptfs.adapters.sources import Concat
from ckptfs.store.log.entries import Content, Piece
from ckptfs.store.store import Store
from ckptfs.writing.cutting import Cut, by_range


class AppendedFile:
    """The bytes of a stored version, followed by `tail`.

    An append goes to the end of the file as it is at the commit, which another machine may have made longer since the
    file was opened. So writers keep only their `tail`, and build one of these on whichever version they find.
    """

    def __init__(self, store: Store, current: Content, tail: Source) -> None:
        both = Concat([(current.size, functools.partial(store.open, current)), (tail.size, lambda: tail)])
        self.size = both.size
        self._both = both
        self._pieces = {} if current.key else by_range(store.pieces(current))  # an external object has no chunks

    def read(self, offset: int, length: int) -> bytes:
        return self._both.read(offset, length)

    def known(self, cut: Cut) -> Piece | None:
        """Return the stored piece that has exactly these bytes, if there is one."""
        return self._pieces.get((cut.offset, cut.length))
