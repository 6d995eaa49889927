"""Quick counts that refuse an outsize index before it is parsed, which would take many times its size in memory."""

from collections.abc import Iterator

from ckptfs.adapters.layout import MAX_TENSORS, Stream
from ckptfs.adapters.sources import BLOCK_BYTES, read_exactly
from ckptfs.errors import FormatError

MAX_JSON_VALUES = 4_000_000


def too_many_tensors(limit: int = MAX_TENSORS) -> FormatError:
    return FormatError(f"has more than {limit:,} tensors")


def count(stream: Stream, offset: int, length: int, *marks: bytes) -> list[int]:
    """How often each mark occurs in a range, which is read a block at a time."""
    totals = [0] * len(marks)
    for block in windows(stream, offset, length, max(map(len, marks))):
        totals = [
            total + block.count(it, 0, BLOCK_BYTES + len(it) - 1) for total, it in zip(totals, marks, strict=True)
        ]
    return totals


def windows(stream: Stream, offset: int, length: int, longest: int) -> Iterator[bytes]:
    """The blocks of a range, which overlap so that a match of `longest` bytes is whole in one of them."""
    for start in range(0, length, BLOCK_BYTES):
        yield read_exactly(stream, offset + start, min(BLOCK_BYTES + longest - 1, length - start))


def check_json(stream: Stream, offset: int, length: int, limit: int = MAX_JSON_VALUES) -> None:
    """Refuses JSON of too many values. They are counted as commas and opening brackets, those inside strings too."""
    if length > limit and sum(count(stream, offset, length, b",", b"[", b"{")) > limit:
        raise FormatError(f"has JSON of more than {limit:,} values")
