import operator
import random

from ckptfs.system import sorted_items
from ckptfs.system.sorted_items import SortedItems


def test_changed_copies_are_as_sorted_lists_and_leave_the_original_alone(monkeypatch):
    monkeypatch.setattr(sorted_items, "_BLOCK", 2)
    rng, expected = random.Random(0), list(range(300, 0, -3))
    items = SortedItems(operator.neg, expected)
    for _ in range(500):
        removed = rng.sample(expected, rng.randint(0, 2))
        added = rng.sample([*removed, *sorted(set(range(400)) - set(expected))], rng.choice([0, 1, 2, 2]))
        before, items = items, items.changed(removed, added)
        assert list(before) == expected
        expected = sorted({*expected} - {*removed} | {*added}, reverse=True)
        assert list(items) == items[:] == list(reversed(items))[::-1] == expected
        assert (len(items), items[-1]) == (len(expected), expected[-1])
        assert list(items.starting_at(-200)) == [each for each in expected if each <= 200]
