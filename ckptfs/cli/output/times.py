"""Times as the commands print and take them."""

import re
from contextlib import suppress
from datetime import datetime, timedelta, timezone

import click

from ckptfs.cli.options import DURATION
from ckptfs.errors import UsageError

_EPOCH = datetime.fromtimestamp(0, timezone.utc)
_MILLISECOND = timedelta(milliseconds=1)
_UNITS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))
_ISO = re.compile(
    r"(\d{4}-\d\d-\d\d)(?:[T ](\d\d:\d\d)(?:(:\d\d)(?:[.,](\d+))?)? ?(?:(Z|UTC)|([+-]\d\d):?(\d\d)?)?)?", re.I
)


def exact(milliseconds: int) -> str:
    """Format a time as local time with its zone, in one word, so that it can be pasted after --at on any machine."""
    moment = (_EPOCH + milliseconds * _MILLISECOND).astimezone()
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def brief(exact_time: str) -> str:
    return exact_time[:16].replace("T", " ")


def duration(seconds: float) -> str:
    """Format a duration as the options take it, in the largest unit that gives a whole number."""
    unit, size = next(each for each in _UNITS if each[1] == 1 or (seconds and not seconds % each[1]))
    return f"{seconds / size:.15g}{unit}"


def parse(text: str, now: float) -> int:
    """Parse an ISO time, which is local if it has no zone, or an age before `now`. Return milliseconds."""
    text = text.strip()
    with suppress(ValueError, OverflowError, click.BadParameter):
        if match := _ISO.fullmatch(text):
            # Python 3.10 reads only the one form that it writes.
            day, minute, second, fraction, utc, hours, minutes = match.groups("")
            zone = "+00:00" if utc else hours and f"{hours}:{minutes or '00'}"
            moment = datetime.fromisoformat(f"{day}T{minute or '00:00'}{second or ':00'}.{fraction[:3]:0<3}{zone}")
            return (moment.astimezone() - _EPOCH) // _MILLISECOND
        if text[-1:].isalpha():  # a bare number could as well be a step or a Unix time
            return int((now - DURATION.convert(text, None, None)) * 1000)
    raise UsageError(f"{text!r} is neither a time such as 2027-01-31T14:05:00 nor an age such as 10m")
