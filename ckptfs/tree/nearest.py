"""The name that a mistyped one was meant to be."""

import difflib
from collections.abc import Iterable


def nearest(name: str, names: Iterable[str]) -> str:
    """The end of an error's line, or nothing if there are no names."""
    return "".join(f"; the nearest is {each!r}" for each in difflib.get_close_matches(name, list(names), 1, 0))
