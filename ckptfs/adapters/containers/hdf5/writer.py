"""Writes arrays as an HDF5 file: a superblock, the arrays end to end, and then the metadata.

It uses the oldest form of each structure. Every HDF5 library reads those, and they hold no checksum and no time.
"""

import io
import itertools
import struct
from collections.abc import Sequence

from ckptfs.adapters.arrays import by_kind, encoded_name, nbytes
from ckptfs.adapters.containers.hdf5 import datatypes
from ckptfs.adapters.containers.hdf5.objects import MessageType
from ckptfs.adapters.containers.hdf5.superblock import SIGNATURE
from ckptfs.adapters.layout import MAX_NESTING, MAX_RANK, Array, Source
from ckptfs.adapters.sources import Concat, Deferred
from ckptfs.errors import FormatError

_UNDEFINED = (1 << 64) - 1
_FANOUT = 8  # nodes have a fixed size, so a small one keeps a file of many small groups small
_SUPERBLOCK = struct.Struct("<8s5x2Bx2H4x4Q")
_SYMBOL = struct.Struct("<2Q24x")
_PLACE = struct.Struct("<2Q6x")  # the address and size of its data end a dataset's header
_NODE = struct.Struct("<4sxBH2Q")
_NODE_BYTES = _NODE.size + 8 * (2 * _FANOUT + 1)
_GROUP_BYTES = 40 + 40 + _NODE_BYTES  # an empty group's header, heap and root node
_NO_FREE_SPACE = 1

_Group = dict[bytes, "_Group | int"]  # members by name; a dataset is its position among the arrays


class _Metadata:
    def __init__(self, start: int) -> None:
        self.start, self.data = start, io.BytesIO()

    @property
    def end(self) -> int:
        return self.start + self.data.tell()

    def add(self, block: bytes) -> int:
        address = self.end
        self.data.write(block)
        return address


def render(arrays: Sequence[Array]) -> Source:
    """A slash in a name makes a group, so `file[name]` in h5py is the array."""
    datasets = sum(by_kind(arrays, lambda array: nbytes(array) + len(_dataset(array)) + _PLACE.size))
    return Deferred(_SUPERBLOCK.size + _SYMBOL.size + datasets + _group_size(_root(arrays)), lambda: _file(arrays))


def _root(arrays: Sequence[Array]) -> _Group:
    root: _Group = {}
    for position, array in enumerate(arrays):
        _insert(root, encoded_name(array.name, "HDF5"), position)
    return root


def _file(arrays: Sequence[Array]) -> Source:
    sizes = by_kind(arrays, nbytes)
    offset = _SUPERBLOCK.size + _SYMBOL.size
    metadata, addresses = _Metadata(offset + sum(sizes)), []
    for dataset, size in zip(by_kind(arrays, _dataset), sizes, strict=True):
        addresses.append(metadata.add(dataset + _PLACE.pack(offset if size else _UNDEFINED, size)))
        offset += size
    root_entry = _SYMBOL.pack(0, _add_group(metadata, _root(arrays), addresses))
    head = _SUPERBLOCK.pack(SIGNATURE, 8, 8, _FANOUT // 2, _FANOUT // 2, 0, _UNDEFINED, metadata.end, _UNDEFINED)
    data = ((size, array.open) for array, size in zip(arrays, sizes, strict=True))
    return Concat(itertools.chain([head + root_entry], data, [metadata.data.getvalue()]))


def _insert(group: _Group, name: bytes, position: int) -> None:
    steps = name.split(b"/")
    if b"" in steps or b"." in steps or len(steps) > MAX_NESTING:
        raise FormatError(f"HDF5 cannot hold the name {name.decode()[:80]!r}")
    leaf = steps.pop()
    member: _Group | int = group
    for parent in steps:
        member = member if isinstance(member, int) else member.setdefault(parent, {})
    if isinstance(member, int) or leaf in member:
        raise FormatError(f"HDF5 cannot hold the name {name.decode()[:80]!r} beside another that has the same path")
    member[leaf] = position


def _group_size(group: _Group) -> int:
    """The bytes that `_add_group` adds."""
    nodes = -(-len(group) // _FANOUT)
    size = _GROUP_BYTES + sum((len(name) | 7) + 1 for name in group) + nodes * (8 + _FANOUT * _SYMBOL.size)
    while (nodes := -(-nodes // _FANOUT)) > 1:
        size += nodes * _NODE_BYTES
    return size + sum(_group_size(member) for member in group.values() if isinstance(member, dict))


def _object(*messages: tuple[MessageType, bytes]) -> bytes:
    padded = [(kind, body + bytes(-len(body) % 8)) for kind, body in messages]
    body = b"".join(struct.pack("<2H4x", kind, len(body)) + body for kind, body in padded)
    return struct.pack("<BxH2I4x", 1, len(messages), 1, len(body)) + body


def _dataset(array: Array) -> bytes:
    """Its header, up to the _PLACE."""
    rank = len(array.shape)
    if rank > MAX_RANK:
        raise FormatError(f"HDF5 cannot hold {array.name[:80]!r}: it has more than {MAX_RANK} axes")
    return _object(
        (MessageType.DATASPACE, struct.pack(f"<2B6x{rank}Q", 1, rank, *array.shape)),
        (MessageType.DATATYPE, datatypes.encode(array.dtype)),
        (MessageType.LAYOUT, bytes([3, 1]) + bytes(_PLACE.size)),
    )[: -_PLACE.size]


def _add_group(metadata: _Metadata, group: _Group, addresses: Sequence[int]) -> int:
    names, symbols = bytearray(8), {}
    for name, member in group.items():
        address = addresses[member] if isinstance(member, int) else _add_group(metadata, member, addresses)
        symbols[name] = _SYMBOL.pack(len(names), address)
        names += name + bytes(8 - len(name) % 8)
    heap = metadata.add(struct.pack("<4s4x3Q", b"HEAP", len(names), _NO_FREE_SPACE, metadata.end + 32) + names)
    ordered = [symbols[name] for name in sorted(symbols)]
    leaves = []
    for first in range(0, len(ordered), _FANOUT):
        some = ordered[first : first + _FANOUT]
        entries = b"".join(some).ljust(_FANOUT * _SYMBOL.size, b"\0")
        leaves.append(
            (metadata.add(struct.pack("<4sBxH", b"SNOD", 1, len(some)) + entries), _SYMBOL.unpack(some[-1])[0])
        )
    tree = _add_tree(metadata, leaves, 0)
    return metadata.add(_object((MessageType.SYMBOL_TABLE, struct.pack("<2Q", tree, heap))))


def _add_tree(metadata: _Metadata, children: list[tuple[int, int]], level: int) -> int:
    """Adds B-tree levels until one node is left. A child is its address and the heap offset of its last name."""
    nodes, key = [], 0
    for first in range(0, len(children) or 1, _FANOUT):
        some = children[first : first + _FANOUT]
        left = metadata.end - _NODE_BYTES if first else _UNDEFINED
        right = metadata.end + _NODE_BYTES if first + _FANOUT < len(children) else _UNDEFINED
        node = _NODE.pack(b"TREE", level, len(some), left, right) + struct.pack("<Q", key)
        node += b"".join(struct.pack("<2Q", *child) for child in some)
        key = some[-1][1] if some else 0
        nodes.append((metadata.add(node.ljust(_NODE_BYTES, b"\0")), key))
    return nodes[0][0] if len(nodes) == 1 else _add_tree(metadata, nodes, level + 1)
