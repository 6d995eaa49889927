"""torch's first format: a tar of `sys_info`, `pickle`, `tensors` and `storages`. torch.load still reads it.

The pickle names each tensor by a key. `tensors` gives each key's shape and storage, and `storages` has the numbers.
"""

import struct
import tarfile
from typing import Any

from msgspec.structs import replace

from ckptfs.adapters.containers import unpickle
from ckptfs.adapters.containers.unpickle import PERSISTENT, Record
from ckptfs.adapters.containers.zip_reader import STORED, ZipEntry
from ckptfs.adapters.dtypes import itemsize
from ckptfs.adapters.layout import MAX_RANK, MAX_TENSORS, Source
from ckptfs.adapters.limits import too_many_tensors
from ckptfs.adapters.sources import Slice, SourceFile, read_exactly
from ckptfs.adapters.torch.pickled_tensors import FOLDED, Omitted, Storage, storage_of, tensor_of, view_of
from ckptfs.errors import FormatError, Truncated

_MEMBERS = ("sys_info", "pickle", "tensors", "storages")
_MAGIC_AT = 257
_EXTENDED_HEADER = 2 * tarfile.BLOCKSIZE  # Python puts one before a member whose time has a fraction


def claims(source: Source) -> bool:
    if source.read(_MAGIC_AT, 5) != b"ustar":
        return False
    is_extended = source.read(156, 1) == tarfile.XHDTYPE
    return source.read(_EXTENDED_HEADER if is_extended else 0, 9) == b"sys_info\0"


def read(source: Source) -> tuple[unpickle.Pickle, dict[str, Storage], dict[str, ZipEntry], ZipEntry]:
    """Return the pickle with its tensors filled in, the storages and their places by key, and the pickle's place."""
    members, budget = _members(source), unpickle.Budget()
    try:
        storages, places = _storages(_Records(source, members["storages"], budget))
        objects = {key: _whole(storage) for key, storage in storages.items()}
        objects |= _tensors(_Records(source, members["tensors"], budget), storages)

        def fold(record: Record) -> bool:
            if record.maker is not PERSISTENT or type(record.args[0]) not in (str, int):
                return False
            record.maker, record.args = FOLDED, (objects[str(record.args[0])],)
            return True

        place = members["pickle"]
        pickle = unpickle.load(Slice(source, place.offset, place.size), 0, fold, budget)
    except (Truncated, LookupError, TypeError, ValueError):  # every member is whole, so no more will come
        raise FormatError("has a damaged list of tensors or storages") from None
    return pickle, {key: storages[key] for key in places}, places, place


def _members(source: Source) -> dict[str, ZipEntry]:
    found = {}
    try:
        with tarfile.open(fileobj=SourceFile(source), mode="r:") as archive:
            for _, member in zip(_MEMBERS, archive, strict=False):
                if member.offset_data + member.size <= source.size:
                    found[member.name] = ZipEntry(member.name, member.offset_data, member.size, member.size, STORED)
    except tarfile.TarError:
        pass
    if missing := [name for name in _MEMBERS if name not in found]:
        raise Truncated(f"is cut short: its tar has no whole {missing[0]!r}")
    return found


class _Records:
    """Reads a member from front to back: pickles, with binary numbers between them."""

    def __init__(self, source: Source, member: ZipEntry, budget: unpickle.Budget) -> None:
        self._source, self._budget = Slice(source, 0, member.offset + member.size), budget
        self.offset = member.offset

    def pickled(self) -> Any:
        pickle = unpickle.load(self._source, self.offset, None, self._budget)
        self.offset = pickle.end
        return pickle.value

    def count(self) -> range:
        if (count := self.pickled()) > MAX_TENSORS:
            raise too_many_tensors()
        return range(count)

    def numbers(self, count: int) -> tuple[int, ...]:
        data = read_exactly(self._source, self.offset, 8 * count)
        self.offset += len(data)
        return struct.unpack(f"<{count}q", data)


def _storages(records: _Records) -> tuple[dict[str, Storage], dict[str, ZipEntry]]:
    """Return every storage, views of others too, and the places of those that hold the numbers."""
    storages, places = {}, {}
    for _ in records.count():
        key, device, cls = records.pickled()
        storage = storage_of(Record(PERSISTENT, (("storage", cls, str(key), device, *records.numbers(1)),)))
        storages[storage.key] = storage
        places[storage.key] = ZipEntry(storage.key, records.offset, storage.length, storage.length, STORED)
        records.offset += storage.length
    for key, root, start, _ in records.pickled():
        storage = storages[str(root)]
        if not 0 <= start * itemsize(storage.dtype) <= storage.length:
            raise ValueError
        storages[str(key)] = replace(storage, skip=start * itemsize(storage.dtype))
    return storages, places


def _whole(storage: Storage) -> Any:
    return tensor_of(Record(PERSISTENT, (storage,)))


def _tensors(records: _Records, storages: dict[str, Storage]) -> dict[str, Any]:
    tensors = {}
    for _ in records.count():
        key, storage_key, _ = records.pickled()
        rank = records.numbers(1)[0] & 0xFFFFFFFF  # the upper half was left uninitialised
        if rank > MAX_RANK:
            raise ValueError
        shape, strides, (start,) = records.numbers(rank), records.numbers(rank), records.numbers(1)
        if not rank:  # there were no scalars yet: this is an empty tensor, which may have no storage
            shape, strides = (0,), (1,)
        if storage := storages.get(str(storage_key)):
            tensors[str(key)] = view_of((Record(PERSISTENT, (storage,)), start, shape, strides))
        elif rank:
            raise ValueError
        else:
            tensors[str(key)] = Omitted("it is empty and has no storage")
    return tensors
