"""A map from byte ranges to values."""

import bisect
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class RangeMap(Generic[T]):
    """Ranges (start, end, value) in order, without overlap. Neighbours with equal values are one range."""

    def __init__(self, ranges: Iterable[tuple[int, int, T]] = ()) -> None:
        self._ranges = list(ranges)

    def __iter__(self) -> Iterator[tuple[int, int, T]]:
        return iter(self._ranges)

    def assign(self, start: int, end: int, value: T | None) -> None:
        """Give a range a value, or with None, take it out."""
        if start >= end:
            return
        ranges = self._ranges
        if ranges and ranges[-1][1:] == (start, value):  # as for nearly every write
            ranges[-1] = (ranges[-1][0], end, ranges[-1][2])
            return
        first = bisect.bisect_left(ranges, start, key=lambda item: item[1])
        last = bisect.bisect_right(ranges, end, key=lambda item: item[0])
        new: list[tuple[int, int, T]] = []
        if first < last:
            left, right = ranges[first], ranges[last - 1]
            if left[2] == value:
                start = min(start, left[0])
            elif left[0] < start:
                new.append((left[0], start, left[2]))
            if right[2] == value:
                end = max(end, right[1])
            elif right[1] > end:
                new.append((end, right[1], right[2]))
        if value is not None:
            new.append((start, end, value))
        ranges[first:last] = sorted(new, key=lambda item: item[0])

    def within(self, start: int, end: int) -> list[tuple[int, int, T]]:
        """The ranges that meet this one, cut to it."""
        first = bisect.bisect_right(self._ranges, start, key=lambda item: item[1])
        last = bisect.bisect_left(self._ranges, end, key=lambda item: item[0])
        found = self._ranges[first:last] if start < end else ()
        return [(max(left, start), min(right, end), value) for left, right, value in found]

    def covers(self, start: int, end: int) -> bool:
        return sum(right - left for left, right, _ in self.within(start, end)) == end - start
