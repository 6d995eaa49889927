"""The lowest level of an HDF5 file: its superblock, and bounded reads of its metadata.

The format is parsed here and not by libhdf5, which can crash, hang or allocate without bound on a damaged file.
"""

from dataclasses import dataclass

from ckptfs.adapters.layout import MAX_HEADER_BYTES, Source
from ckptfs.adapters.sources import read_exactly
from ckptfs.adapters.versions import NOT_CLOSED
from ckptfs.errors import FormatError, Truncated

SIGNATURE = b"\x89HDF\r\n\x1a\n"
_USER_BLOCK_SIZES = [512 << shift for shift in range(12)]
_SUPERBLOCK_BYTES = 128
MAX_LINKS = 200_000  # groups and datasets; each takes many times as long to read as a tensor of another format
MAX_OTHER_STRUCTURES = 500_000
_STRUCTURES_A_LINK = 40


class Unsupported(FormatError):
    """One object is sound but cannot be shown as a tensor. The rest of the file can."""


def damaged(what: str) -> FormatError:
    return FormatError(f"the HDF5 file is damaged: bad {what}")


@dataclass(frozen=True)
class Superblock:
    base: int  # addresses count from here
    address_size: int
    length_size: int
    root: int = 0
    stated_base: int = 0
    end: int = 0
    marked_open: bool = False  # a writer has it open, or left this mark behind
    version: int = 0


class Cursor:
    """Reads the little-endian fields of the structure that lies at `origin` in the file."""

    __slots__ = ("data", "origin", "position", "superblock")

    def __init__(self, superblock: Superblock, data: bytes, origin: int = 0) -> None:
        self.superblock, self.data, self.origin, self.position = superblock, data, origin, 0

    @property
    def left(self) -> int:
        return len(self.data) - self.position

    def take(self, size: int) -> bytes:
        start = self.position
        self.position += size
        if size < 0 or self.position > len(self.data):
            raise damaged("field length")
        return self.data[start : self.position]

    def skip(self, size: int) -> "Cursor":
        self.take(size)
        return self

    def part(self, size: int) -> "Cursor":
        origin = self.origin + self.position
        return Cursor(self.superblock, self.take(size), origin)

    def number(self, size: int = 1) -> int:
        return int.from_bytes(self.take(size), "little")

    def length(self) -> int:
        return self.number(self.superblock.length_size)

    def address(self) -> int | None:
        """An offset in the file, or None where nothing is allocated."""
        size = self.superblock.address_size
        value = self.number(size)
        return None if value == (1 << 8 * size) - 1 else self.superblock.base + value


class Hdf5File:
    """All metadata is read against one budget, so loops and shared structures in a damaged file end."""

    def __init__(self, source: Source) -> None:
        superblock = find_superblock(source)
        if superblock is None:
            raise FormatError("is not an HDF5 file")
        if superblock.marked_open and superblock.version >= 3:  # libhdf5 heeds the mark only from this version on
            raise Truncated(NOT_CLOSED)
        if source.size < superblock.end:
            raise Truncated(f"is cut short: it has {source.size:,} of {superblock.end:,} bytes")
        self.source, self.superblock = source, superblock
        self.address_size, self.length_size = superblock.address_size, superblock.length_size
        self.chunks = self._links = 0  # listed so far
        self._structures_left = MAX_OTHER_STRUCTURES
        self._budget = min(MAX_HEADER_BYTES, 32 * source.size + (1 << 20))

    def spend(self, size: int) -> None:
        self._budget -= size
        if self._budget < 0:
            raise FormatError(f"has HDF5 metadata that loops or is larger than {MAX_HEADER_BYTES >> 20} MiB")

    def count_structures(self, count: int = 1) -> None:
        """Bounds the time of a parse, which goes by the number of structures and not by their bytes."""
        self._structures_left -= count
        if self._structures_left < 0:
            raise FormatError(
                f"has HDF5 metadata that loops or has more than {MAX_OTHER_STRUCTURES:,} structures besides its arrays"
            )

    def count_links(self, count: int = 1) -> None:
        self._links += count
        self._structures_left += count * _STRUCTURES_A_LINK
        if self._links > MAX_LINKS:
            raise FormatError(f"has more than {MAX_LINKS:,} groups and datasets")

    def count_chunk(self) -> None:
        self.chunks += 1
        self._structures_left += 2

    def check(self, address: int | None, size: int) -> int:
        if address is None or size < 0 or address + size > self.superblock.end:
            raise damaged("address")
        return address

    def at(self, address: int | None, size: int, signature: bytes = b"") -> Cursor:
        """The `size` bytes that follow `signature` at `address`."""
        size += len(signature)
        address = self.check(address, size)
        self.spend(max(size, 16))
        self.count_structures()
        cursor = Cursor(self.superblock, read_exactly(self.source, address, size), address)
        if signature and cursor.take(len(signature)) != signature:
            raise damaged(f"{signature.decode()} block")
        return cursor


def find_superblock(source: Source) -> Superblock | None:
    if source.read(0, len(SIGNATURE)) == SIGNATURE:
        return _superblock(source, 0)
    for base in _USER_BLOCK_SIZES:
        if base + _SUPERBLOCK_BYTES <= source.size and source.read(base, len(SIGNATURE)) == SIGNATURE:
            found = _superblock(source, base)
            # Otherwise it is an archive with an HDF5 member that happens to start here.
            if found.stated_base == base or found.end == source.size:
                return found
    return None


def _superblock(source: Source, base: int) -> Superblock:
    head = read_exactly(source, base, 24)
    version = head[8]
    if version > 3:
        raise FormatError(f"has the unknown HDF5 superblock version {version}")
    address_size, length_size, flags = (head[13], head[14], head[20]) if version < 2 else head[9:12]
    if not {address_size, length_size} <= {2, 4, 8, 16}:
        raise damaged("superblock")
    sizes = Superblock(base, address_size, length_size)
    start, count = (24 + 4 * version, 6) if version < 2 else (12, 4)
    fields = Cursor(sizes, read_exactly(source, base + start, count * address_size))
    stated_base, _, end, *_, root = (fields.number(address_size) for _ in range(count))
    # Bit 0 is set while a writer has the file open. Early libraries left both low bits set in finished files.
    return Superblock(
        base, address_size, length_size, base + root, stated_base, end - stated_base + base, flags & 3 == 1, version
    )
