"""The name that a mistyped one was meant to be."""

import difflib
from collections.abc import Iterable

_LISTED = 6
_CLOSE = 0.6


def nearest(name: str, names: Iterable[str]) -> str:
    """The end of an error's line: a name that is close, or else what there is. Nothing if there are no names."""
    names = list(names)
    if close := _by_number(name, names) or _by_part(name, names) or _by_spelling(name, names):
        return f"; the nearest is {close!r}"
    more = f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    return f"; there {'are' if names[1:] else 'is'} {', '.join(map(repr, names[:_LISTED]))}{more}" if names else ""


def _by_number(name: str, names: list[str]) -> str:
    numbers = [each for each in names if each.isdecimal()] if name.isdecimal() and len(name) < 100 else []
    return min(numbers, key=lambda each: abs(int(each) - int(name)), default="")


def _by_part(name: str, names: list[str]) -> str:
    """`team/gpt2` for `gpt2`, and `module.fc.weight` for `fc.weight`."""
    part = f".{name.replace('/', '.')}."
    return min((each for each in names if part in f".{each.replace('/', '.')}."), key=len, default="")


def _by_spelling(name: str, names: list[str]) -> str:
    """A directory that two paths share does not make them alike."""
    for each in difflib.get_close_matches(name, names, _LISTED, _CLOSE):
        shared = max(end for end in range(len(name) + 1) if name[:end] == each[:end] and name[:end][-1:] in "/")
        if difflib.SequenceMatcher(None, name[shared:], each[shared:]).ratio() >= _CLOSE:
            return each
    return ""
