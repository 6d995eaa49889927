"""The groups and datasets of an HDF5 file: their headers, links and text attributes."""

import functools
import itertools
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum

from ckptfs.adapters.containers.hdf5 import indexes as indexes
from ckptfs.adapters.containers.hdf5.superblock import MAX_LINKS, Cursor, Hdf5File, Unsupported, damaged
from ckptfs.adapters.layout import MAX_NESTING
from ckptfs.adapters.shapes import checked_shape
from ckptfs.errors import FormatError

_MAX_SOFT_LINKS = 16  # as in libhdf5
_SHARED = 2
_CACHED_GROUP, _CACHED_SOFT_LINK = 1, 2
_MANY_OBJECTS = 10_000
_OLD_MESSAGE, _NEW_MESSAGE, _ORDERED_MESSAGE = map(struct.Struct, ("<HHB3x", "<BHB", "<BHB2x"))


class MessageType(IntEnum):
    DATASPACE = 1
    LINK_INFO = 2
    DATATYPE = 3
    OLD_FILL = 4
    FILL = 5
    LINK = 6
    EXTERNAL_STORAGE = 7
    LAYOUT = 8
    FILTERS = 11
    ATTRIBUTE = 12
    CONTINUATION = 16
    SYMBOL_TABLE = 17
    ATTRIBUTE_INFO = 21


_KNOWN = frozenset(MessageType)

Target = int | str | None  # an object's address, a soft link's path, or None for a link out of the file
Attributes = dict[str, list[str]]


@dataclass(frozen=True)
class ObjectHeader:
    """The messages that make up one object."""

    file: Hdf5File
    messages: dict[int, list[tuple[int, Cursor]]]

    def all(self, kind: MessageType) -> list[Cursor]:
        return [body for _, body in self.messages.get(kind, ())]

    def get(self, kind: MessageType) -> Cursor | None:
        if kind not in self.messages:
            return None
        flags, body = self.messages[kind][0]
        if not flags & _SHARED:
            return body
        version, place = body.take(2)
        if version == 3 and place == 1:
            raise Unsupported("uses the shared message table")
        address = body.skip(6 + self.file.length_size if version == 1 else 0).address()
        return next(iter(header(self.file, address).all(kind)), None)

    def require(self, kind: MessageType) -> Cursor:
        if (body := self.get(kind)) is None:
            raise damaged("object header")
        return body


def header(file: Hdf5File, address: int | None) -> ObjectHeader:
    head = file.at(address, 16)
    new = head.data.startswith(b"OHDR")
    if new:
        options = head.data[5]
        at, width = head.origin + 6 + (16 if options & 32 else 0) + (4 if options & 16 else 0), 1 << (options & 3)
        blocks = [file.at(at + width, file.at(at, width).number(width))]
        prefix = _ORDERED_MESSAGE if options & 4 else _NEW_MESSAGE
    elif head.number() == 1:
        blocks, prefix = [file.at(head.origin + 16, head.skip(7).number(4))], _OLD_MESSAGE
    else:
        raise damaged("object header")
    messages: dict[int, list[tuple[int, Cursor]]] = {}
    while blocks:
        block = blocks.pop()
        while block.left >= prefix.size:
            file.count_structures()
            kind, size, flags = prefix.unpack(block.take(prefix.size))
            body = block.part(size)
            if kind == MessageType.CONTINUATION:
                start, size = body.address(), body.length()
                blocks.append(file.at(start, size - 8, b"OCHK") if new else file.at(start, size))
            elif kind in _KNOWN:
                file.spend(0 if size >= 8 else 256)  # what it takes in memory, where the file pays next to nothing
                messages.setdefault(kind, []).append((flags, body))
    return ObjectHeader(file, messages)


def dataspace(body: Cursor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A shape, and the most that it may grow to."""
    version, rank, flags, kind = body.take(4)
    if version == 1:
        body.skip(4)
    elif kind == 2:
        raise Unsupported("has no shape")
    shape = checked_shape([body.length() for _ in range(rank)])
    return shape, tuple(body.length() for _ in range(rank)) if flags & 1 else shape


def walk(file: Hdf5File) -> Iterator[tuple[str, ObjectHeader | None]]:
    """Each object by path, with None for a link out of the file.

    A dataset comes under each of its names and a group under its first, so cycles end.
    """
    listed = functools.cache(lambda address: _links(header(file, address)))
    entered = set()

    def resolve(group: int, path: str, hops: Iterator[int]) -> int | None:
        if next(hops, None) is None:
            return None
        at = file.superblock.root if path.startswith("/") else group
        file.spend(len(path))
        for name in path.split("/"):
            target = at if name in ("", ".") else listed(at).get(name)
            if (target := resolve(at, target, hops) if isinstance(target, str) else target) is None:
                return None
            at = target
        return at

    def visit(path: str, address: int, soft: bool, depth: int) -> Iterator[tuple[str, ObjectHeader | None]]:
        file.spend(len(path))
        if address in entered:
            return
        found = header(file, address)
        if MessageType.LAYOUT in found.messages:
            yield path, found
        elif not soft:
            if depth > MAX_NESTING:
                raise FormatError(f"has groups nested more than {MAX_NESTING} deep")
            entered.add(address)
            yield path, found
            for name, target in _links(found).items():
                child = f"{path}/{name}" if path else name
                if target is None:
                    yield child, None
                elif isinstance(target, int):
                    yield from visit(child, target, False, depth + 1)
                elif (target := resolve(address, target, iter(range(_MAX_SOFT_LINKS)))) is not None:
                    yield from visit(child, target, True, depth + 1)

    for count, found in enumerate(visit("", file.superblock.root, False, 0)):
        if count == _MANY_OBJECTS:
            _count_links_ahead(Hdf5File(file.source))
        yield found


def _count_links_ahead(file: Hdf5File) -> None:
    """Refuses too many links without reading their objects. An old-style group says which of its members are groups."""
    trees = [table.address() for table in header(file, file.superblock.root).all(MessageType.SYMBOL_TABLE)]
    seen = set(trees)
    for tree in trees:
        for entry in _symbol_entries(file, tree):
            if entry.skip(file.length_size + file.address_size).number(4) != _CACHED_GROUP:
                continue
            if (below := entry.skip(4).address()) not in seen:
                seen.add(below)
                trees.append(below)


def attribute_reader(file: Hdf5File, wanted: Callable[[str], object]) -> Callable[[ObjectHeader], Attributes]:
    """Reads an object's attributes that are text and have a `wanted` name."""
    collection = functools.cache(functools.partial(indexes.global_heap, file))

    def variable_text(body: Cursor) -> bytes:
        size, address, number = body.number(4), body.address(), body.number(4)
        file.spend(size)
        return collection(address).get(number, b"")[:size] if size else b""

    def read(owner: ObjectHeader) -> Attributes:
        bodies = [body for flags, body in owner.messages.get(MessageType.ATTRIBUTE, ()) if not flags & _SHARED]
        for info in owner.all(MessageType.ATTRIBUTE_INFO):
            find, records = _dense(file, info, 2)
            bodies += [find(record.part(8)) for record in records if record.left > 8 and not record.data[8] & _SHARED]
        found = {}
        for body in bodies:
            version, shared, *sizes = struct.unpack("<BB3H", body.take(8))
            body.skip(1 if version == 3 else 0)
            label, datatype, space = (body.part(size + (-size % 8 if version == 1 else 0)) for size in sizes)
            name = _text(label.data)
            if shared or not wanted(name):
                continue
            kind, bits, size = datatype.number() & 15, datatype.number(3), datatype.number(4)
            if (kind, bits & 15) == (9, 1):
                size = 8 + file.address_size
            elif kind != 3 or not size:
                continue
            try:
                shape, _ = dataspace(space)
            except Unsupported:
                continue
            file.count_structures(shape[0] if len(shape) == 1 else 1)
            values = (body.part(size) for _ in range(shape[0] if shape else 1)) if len(shape) < 2 else iter(())
            found[name] = [_text(value.data if kind == 3 else variable_text(value)) for value in values]
        return found

    return read


def _text(raw: bytes) -> str:
    return raw.partition(b"\0")[0].decode(errors="backslashreplace")


def _dense(file: Hdf5File, info: Cursor, order_size: int) -> tuple[Callable[[Cursor], Cursor], Iterator[Cursor]]:
    """The heap and the index of links or attributes that outgrew their object's header."""
    heap = info.skip(order_size if info.skip(1).number() & 1 else 0).address()
    if heap is None:
        return lambda identifier: identifier, iter(())
    return indexes.fractal_heap(file, heap), indexes.new_tree(file, info.address())


def _links(group: ObjectHeader) -> dict[str, Target]:
    """A group's members, in the order of their creation where the file shows it."""
    bodies = group.all(MessageType.LINK)
    group.file.count_links(len(bodies))
    for info in group.all(MessageType.LINK_INFO):
        find, records = _dense(group.file, info, 8)
        identifiers = list(itertools.islice(records, MAX_LINKS + 1))
        group.file.count_links(len(identifiers))
        bodies += [find(record.skip(4)) for record in identifiers]
    links = [_link(body) for body in bodies]
    for table in group.all(MessageType.SYMBOL_TABLE):
        links += _symbols(group.file, table)
    links.sort(key=lambda link: link[:2])
    members = {name: target for _, name, target in links}
    if len(members) < len(links) or any(not name or "/" in name for name in members):
        raise damaged("link name")
    return members


def _link(body: Cursor) -> tuple[int, str, Target]:
    flags = body.skip(1).number()
    kind, order = body.number(1 if flags & 8 else 0), body.number(8 if flags & 4 else 0)
    name = _text(body.take(body.skip(1 if flags & 16 else 0).number(1 << (flags & 3))))
    if kind == 0:
        return order, name, body.address()
    return order, name, _text(body.take(body.number(2))) if kind == 1 else None


def _symbols(file: Hdf5File, table: Cursor) -> Iterator[tuple[int, str, Target]]:
    """The members of an old-style group. Names are appended to its heap, so their offsets give their order."""
    tree = table.address()
    heap = file.at(table.address(), 4 + 2 * file.length_size + file.address_size, b"HEAP").skip(4)
    size = heap.length()
    names = file.at(heap.skip(file.length_size).address(), size).data

    def text(offset: int) -> str:
        end = names.find(b"\0", offset) if offset < size else -1
        if end < 0:
            raise damaged("link name")
        file.spend(end - offset)
        return _text(names[offset:end])

    for entry in _symbol_entries(file, tree):
        offset, address, soft = entry.length(), entry.address(), entry.number(4) == _CACHED_SOFT_LINK
        yield offset, text(offset), text(entry.skip(4).number(4)) if soft else address


def _symbol_entries(file: Hdf5File, tree: int | None) -> Iterator[Cursor]:
    entry_size = file.length_size + file.address_size + 24
    for leaf in indexes.old_tree(file, tree, file.length_size):
        head = file.at(leaf.skip(file.length_size).address(), 4, b"SNOD").skip(2)
        entries = file.at(head.origin + 8, head.number(2) * entry_size)
        file.count_links(entries.left // entry_size)
        while entries.left:
            yield entries.part(entry_size)
