"""Protocol buffer messages, read without their schema."""

from collections.abc import Iterator

from ckptfs.errors import FormatError

_MAX_FIELDS = 1_000_000
_MALFORMED = "holds a malformed record"


def varint(data: bytes, at: int) -> tuple[int, int]:
    """The unsigned number at `at`, and where it ends."""
    if at < len(data) and data[at] < 0x80:
        return data[at], at + 1
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80 and value < 1 << 64:
            return value, at + index + 1
    raise FormatError(_MALFORMED)


def fields(data: bytes) -> Iterator[tuple[int, int | bytes]]:
    """Each field's number and value. Fixed-width fields are passed over."""
    at = 0
    for _ in range(_MAX_FIELDS + 1):
        if at >= len(data):
            return
        tag, at = varint(data, at)
        kind = tag & 7
        if kind in (1, 5):
            at += 8 if kind == 1 else 4
            continue
        value, at = varint(data, at)
        if kind == 0:
            yield tag >> 3, value
        elif kind == 2 and at + value <= len(data):
            yield tag >> 3, data[at : at + value]
            at += value
        else:
            raise FormatError(_MALFORMED)
    raise FormatError(f"holds a record of more than {_MAX_FIELDS:,} fields")


def text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise FormatError("holds a name that is not UTF-8") from None


class Message:
    def __init__(self, data: bytes) -> None:
        self._numbers: dict[int, int] = {}
        self._blobs: dict[int, list[bytes]] = {}
        for field, value in fields(data):
            if isinstance(value, int):
                self._numbers[field] = value
            else:
                self._blobs.setdefault(field, []).append(value)

    def number(self, field: int, default: int = 0) -> int:
        return self._numbers.get(field, default)

    def blob(self, field: int) -> bytes:
        return self._blobs.get(field, [b""])[-1]

    def text(self, field: int) -> str:
        return text(self.blob(field))

    def messages(self, field: int) -> Iterator["Message"]:
        return map(Message, self._blobs.get(field, ()))
