"""The small values that a checkpoint keeps beside its tensors, and notes on what a file leaves out."""

import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ckptfs.adapters import limits
from ckptfs.adapters.layout import MAX_HEADER_BYTES, Member
from ckptfs.adapters.sources import read_exactly
from ckptfs.errors import FormatError

MAX_VALUES = 100
MAX_TEXT = 256
BEST = "best_checkpoints"  # the key of the saves that a trainer's own state names as its best

_COUNTERS = {
    "step": (
        *("global_step", "global_steps", "step", "iteration", "iter", "iter_num"),
        *("current_step", "train_step", "num_updates"),
    ),
    "epoch": ("epoch", "current_epoch"),
}


def read_json(member: Member) -> Any:
    """What a JSON file holds. Python's writers may add NaN and Infinity, and editors a BOM."""
    if member.size > MAX_HEADER_BYTES:
        raise FormatError(f"is larger than {MAX_HEADER_BYTES >> 20} MiB")
    limits.check_json(source := member.open(), 0, member.size)
    try:
        return json.loads(bytes(read_exactly(source, 0, member.size)))
    except (ValueError, RecursionError) as error:
        place = f" (line {error.lineno:,})" if isinstance(error, json.JSONDecodeError) else ""
        raise FormatError(f"is cut short or is not JSON{place}") from None


def storable(text: str) -> str:
    """`text` without the lone surrogates that a pickle can hold and UTF-8 cannot."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def small_scalar(value: Any) -> bool | int | float | str | None:
    """`value` if it is a small scalar. A loss may be NaN or infinite, so those count, though strict JSON lacks them."""
    if type(value) is str:
        return storable(value) if len(value) <= MAX_TEXT else None
    if type(value) is float:
        return value
    return value if isinstance(value, int) and value.bit_length() < 64 else None


def scalars(entries: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """The first few entries that are small scalars under a short name."""
    pairs = ((small_scalar(key), scalar) for key, value in entries if (scalar := small_scalar(value)) is not None)
    kept = ((key, value) for key, value in pairs if type(key) is str)
    return dict(itertools.islice(kept, MAX_VALUES))


def base_names(paths: Iterable[Any]) -> list[str]:
    """The last part of each of the first few paths, which may be from Windows. Other values are left out."""
    names = (path.replace("\\", "/").rstrip("/").rpartition("/")[2] for path in paths if type(path) is str)
    return [storable(name) for name in itertools.islice(names, MAX_VALUES) if 0 < len(name) <= MAX_TEXT]


def with_counters(values: Mapping[str, Any]) -> dict[str, Any]:
    """`values` with "step" and "epoch" as whole numbers, under whichever usual name they were saved, or not at all."""
    result = {key: value for key, value in values.items() if key not in _COUNTERS}
    sections = [values, *(values[key] for key in ("meta", "metadata", "train_state") if type(values.get(key)) is dict)]
    for counter, names in _COUNTERS.items():
        counts = (_count(section.get(name)) for section in sections for name in names)
        if (count := next((count for count in counts if count is not None), None)) is not None:
            result[counter] = count
    return result


def left_out(reasons: Sequence[tuple[str, str]]) -> str:
    """One line on the arrays that a file cannot show, given their names and why."""
    if not reasons:
        return ""
    name, reason = reasons[0]
    return f"{name[:MAX_TEXT]!r} is left out: {reason}" + (f" (and {len(reasons) - 1:,} more)" if reasons[1:] else "")


def _count(value: Any) -> int | None:
    if type(value) is str and value.isascii() and value.isdigit() and len(value) < 19:
        return int(value)
    return int(value) if type(value) in (int, float) and 0 <= value < 1 << 63 and value == int(value) else None
