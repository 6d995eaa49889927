"""The checkpoints of `Saver(write_version=1)`: one table with the values inside it. They are stored, but not read."""

import re
from collections.abc import Iterator, Mapping

from ckptfs.adapters.containers import leveldb_table
from ckptfs.adapters.layout import Adapter, Checkpoint, Layout, Member, Source

FORMAT = "tensorflow-v1"

# The first table entry: an empty key, and a list of tensors whose first has a name.
_HEADER = re.compile(rb"\0\0(?:[\x80-\xff]{0,4}[\x01-\x7f]\x0a){3}")
_SHARD = re.compile(r"(.+)-[0-9]{5}-of-([0-9]{5})", re.DOTALL)
_PROBLEM = "is in TensorFlow's V1 format, whose tensors ckptfs does not read: save it again with write_version=2"


def claims(source: Source) -> bool:
    """The writer renames a file only once it is whole, so one without a footer is not of this format."""
    return bool(_HEADER.match(source.read(0, 24))) and leveldb_table.has_footer(source)


def inspect(source: Source) -> Layout:
    return Layout(FORMAT, problem=_PROBLEM)


def join(members: Mapping[str, Member]) -> Iterator[Checkpoint]:
    """Join the shards of a save. `Saver.restore` takes them as one pattern."""
    whole = {name for name, member in members.items() if member.format == FORMAT}
    for prefix, count in sorted({shard.groups() for shard in map(_SHARD.fullmatch, whole) if shard}):
        shards = [f"{prefix}-{number:05d}-of-{count}" for number in range(int(count))]
        files = tuple(filter(members.__contains__, shards))
        incomplete = next((f"{name} is missing or cut short" for name in shards if name not in whole), "")
        yield Checkpoint(f"{prefix}-?????-of-{count}", FORMAT, files, problem=_PROBLEM, incomplete=incomplete)


ADAPTER = Adapter(FORMAT, claims, inspect, join=join)
