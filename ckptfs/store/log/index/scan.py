"""Reading the whole index in order, a batch at a time."""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np

from ckptfs.errors import Unavailable
from ckptfs.store.log.index import rows
from ckptfs.store.log.index.rows import Renumbering, Rows
from ckptfs.store.log.index.segments import LevelReader, SegmentLost, within

BATCH_ROWS = 100_000


class Overtaken(Unavailable):
    """Another collector, `verify` or a new setting changed what a long job had read."""

    def __init__(self) -> None:
        super().__init__("the store changed while all of its chunks were gone through: try again")


class Frozen(NamedTuple):
    """The index at one moment."""

    commit: int
    packs: dict[int, tuple[str, int]]  # name and size by number, oldest first
    next_pack: int
    levels: tuple[LevelReader, ...]
    rows: Rows  # of the packs that are in no level
    damaged: frozenset[tuple[bytes, str]]
    losses: int


class Scan:
    """The rows of some packs, or of all. Each pass gives the same rows, whatever happens to the index meanwhile.

    In these rows, a pack's number is its position in `packs`.
    """

    def __init__(self, index: Frozen, recover: Callable[[str], Frozen], only: Collection[str] | None = None) -> None:
        self.sizes = {name: size for name, size in index.packs.values() if only is None or name in only}
        self.packs = list(self.sizes)
        self.damaged, self.losses = index.damaged, index.losses
        self._recover = recover
        self._read_from(index)
        self.max_rows = len(self._rows) + sum(each.level.row_count for each in self._levels)

    def batches(self) -> Iterator[Rows]:
        """Yield the rows by rising key. Rows with one key are in one batch, in no set order."""
        count = self.max_rows // BATCH_ROWS + 1
        for number in range(count):
            yield self._between((number << 64) // count, ((number + 1) << 64) // count - 1)

    def _between(self, low: int, high: int) -> Rows:
        while True:
            try:
                found = [within(self._rows, low, high), *(level.between(low, high) for level in self._levels)]
                return rows.merged(map(self._renumber, found))
            except SegmentLost as lost:
                self._read_from(self._recover(lost.name))

    def _read_from(self, index: Frozen) -> None:
        numbers = {name: number for number, (name, _) in index.packs.items() if name in self.sizes}
        if len(numbers) < len(self.packs):
            raise Overtaken
        self._renumber = Renumbering({numbers[name]: position for position, name in enumerate(self.packs)})
        wanted = np.fromiter(numbers.values(), np.int64)
        self._levels = [it for it in index.levels if ((wanted >= it.packs.start) & (wanted < it.packs.stop)).any()]
        self._rows = index.rows
