"""Finds the tables of a Sparse Operation Kit dump that stopped between two of its writes. It goes by sizes alone.

A dump has no marker and records no shape. It appends a table in rounds: some keys, then 64 MiB of weights a GPU. So one
that stopped looks like a table with fewer rows, or with a smaller width. Its weights end exactly where a round does,
but so do those of a whole table whose size is a power of two. The run's other dumps tell which it is.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ckptfs.adapters.tensorflow.sok import HEADER_BYTES, ROUND_BYTES, ends_a_round
from ckptfs.store.log.entries import Directory, File, Path, find

_KEYS, _WEIGHTS = "-key", "-weight"
_KEY_BYTES = 4, 8
_MAX_ROW_BYTES = 1 << 16


class _Table(NamedTuple):
    keys: int  # bytes
    weights: int

    def has(self, key_bytes: int, row_bytes: int) -> bool:
        """Whether there is one row of this size for each key of this size."""
        return self.weights * key_bytes == row_bytes * self.keys


def doubtful(files: Mapping[str, File]) -> tuple[str, ...]:
    """The files of weights that end where a round does. A slot of the same size is written later, and settles it."""
    found = []
    for name, file in files.items():
        if name.endswith(_WEIGHTS) and file.content.size > ROUND_BYTES // 2:
            prefix = name.removesuffix(_WEIGHTS)
            table = _table(files.get(prefix + _KEYS), file)
            columns = (each for other, each in files.items() if other.startswith(prefix + "-") and other != name)
            slots = (each for each in columns if each is not files[prefix + _KEYS])
            if table and any(_row_sizes(table)) and all(each.content.size != file.content.size for each in slots):
                found.append(name)
    return tuple(found)


def why_cut(runs: Directory, base: Path, files: Mapping[str, File], name: str, is_numbered: bool) -> str:
    """Why the doubtful weights `name`, of the step in the directory `base`, are cut short, or ""."""
    keys_name = name.removesuffix(_WEIGHTS) + _KEYS
    keys, weights = files[keys_name], files[name]
    table, others = _table(keys, weights), dict(_in_other_steps(runs, base, keys_name, name) if is_numbered else ())
    assert table
    sizes = list(_row_sizes(table))
    wider = [each for each in sizes if not table.has(*each)]  # with these, the keys are ahead
    own = [each for each in sizes if table.has(*each)]
    if not others:
        is_behind = wider and keys.mtime_ns > weights.mtime_ns
        return f"{name} is cut short: {keys_name} is newer (if the table is whole, `touch` {name})" if is_behind else ""
    has_twin = any(other == table for other, _ in others.values())
    for step, (other, mtime_ns) in sorted(others.items()):
        if any(other.has(*each) for each in wider):
            return f"{name} is cut short: its rows are narrower than in {step}"
        # A smaller table may be cut short itself. One that is not shows a growing table, which ends a round by chance.
        is_larger = other.weights > table.weights and (not has_twin or mtime_ns < weights.mtime_ns)
        grows = not has_twin and any(other.has(size, row) and not ends_a_round(other.weights, row) for size, row in own)
        if own and (is_larger or grows):
            return f"{name} is cut short: it ends where a round of SOK's does, and has another size in {step}"
    return ""


def _table(keys: object, weights: object) -> _Table | None:
    if (
        isinstance(keys, File)
        and isinstance(weights, File)
        and min(keys.content.size, weights.content.size) > HEADER_BYTES
    ):
        return _Table(keys.content.size - HEADER_BYTES, weights.content.size - HEADER_BYTES)
    return None


def _row_sizes(table: _Table) -> Iterator[tuple[int, int]]:
    """The sizes of a key and of a row with which the weights end a round. The keys are at most one round ahead."""
    for size in _KEY_BYTES:
        least, rest = divmod(table.weights * size, table.keys)
        for row in () if rest or least > _MAX_ROW_BYTES else range(least, 2 * least + 1):
            if ends_a_round(table.weights, row):
                yield size, row


def _in_other_steps(runs: Directory, base: Path, keys: str, weights: str) -> Iterator[tuple[str, tuple[_Table, int]]]:
    """The same table, and its time, in each directory beside `base` whose name differs only in its numbers."""
    parent = find(runs, base[:-1])
    for step, entry in parent.children.items() if base and isinstance(parent, Directory) else ():
        if step != base[-1] and isinstance(entry, Directory) and _form(step) == _form(base[-1]):
            file = find(entry, tuple(weights.split("/")))
            if file and (table := _table(find(entry, tuple(keys.split("/"))), file)):
                yield step, (table, file.mtime_ns)


def _form(name: str) -> str:
    return re.sub(r"[0-9]+", "0", name)
