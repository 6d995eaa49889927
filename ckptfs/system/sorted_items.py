"""A sorted sequence that is cheap to make a changed copy of."""

import bisect
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, TypeVar, overload

T = TypeVar("T")

_BLOCK = 512


class SortedItems(Sequence[T]):
    """Immutable, and no two items may have equal keys. A changed copy shares the blocks that it left alone."""

    __slots__ = ("_blocks", "_ends", "_key")

    def __init__(self, key: Callable[[T], Any], items: Iterable[T] = ()) -> None:
        self._key = key
        self._keep(_in_blocks(sorted(items, key=key)))

    def __len__(self) -> int:
        return self._ends[-1] if self._ends else 0

    def __iter__(self) -> Iterator[T]:
        return itertools.chain.from_iterable(self._blocks)

    def __reversed__(self) -> Iterator[T]:
        return itertools.chain.from_iterable(map(reversed, reversed(self._blocks)))

    @overload
    def __getitem__(self, index: int) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> list[T]: ...

    def __getitem__(self, index: int | slice) -> T | list[T]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        index = range(len(self))[index]
        block = bisect.bisect_right(self._ends, index)
        return self._blocks[block][index - self._ends[block]]

    def starting_at(self, key: Any) -> Iterator[T]:
        """The items whose key is not below this one."""
        return map(self.__getitem__, range(bisect.bisect_left(self, key, key=self._key), len(self)))

    def changed(self, removed: Collection[T], added: Collection[T]) -> "SortedItems[T]":
        """A copy without `removed`, which must be among the items, and with `added`."""
        key, blocks = self._key, list(self._blocks)
        if 16 * (len(removed) + len(added)) >= len(self):
            gone = set(removed)
            return SortedItems(key, [*(item for item in self if item not in gone), *added])
        for items, is_added in (removed, False), (added, True):
            for item in items:
                number = bisect.bisect_left(blocks, key(item), hi=len(blocks) - 1, key=lambda block: key(block[-1]))
                block = list(blocks[number])
                position = bisect.bisect_left(block, key(item), key=key)
                block[position : position + (not is_added)] = [item] * is_added
                blocks[number : number + 1] = [tuple(block)] if 0 < len(block) < 2 * _BLOCK else _in_blocks(block)
        copy = SortedItems(key)
        copy._keep(blocks)
        return copy

    def _keep(self, blocks: list[tuple[T, ...]]) -> None:
        self._blocks = tuple(blocks)
        self._ends = tuple(itertools.accumulate(map(len, blocks)))


def _in_blocks(items: list[T]) -> list[tuple[T, ...]]:
    return [tuple(items[start : start + _BLOCK]) for start in range(0, len(items), _BLOCK)]
