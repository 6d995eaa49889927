"""TensorFlow's mutable hash tables, and others with their `export`, `insert` and `remove`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptfs.errors import UsageError

Kind = tuple[str, tuple[int, ...]]  # the dtype and the shape of a row
STRINGS: Kind = "object", ()


def export(table: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    keys, rows = map(np.asarray, table.export())
    if hasattr(table, "_empty_key"):  # a DenseHashTable exports its buckets, used or not, with an axis added to scalars
        import tensorflow

        sentinels = (
            tensorflow.convert_to_tensor(key, table.key_dtype) for key in (table._empty_key, table._deleted_key)
        )
        empty, deleted = (np.asarray(key.numpy(), keys.dtype) for key in sentinels)
        used = (keys != empty).any(axis=1) & (keys != deleted).any(axis=1)
        return keys[used].reshape(-1, *empty.shape), rows[used].reshape(-1, *_row_shape(table, rows))
    return keys, rows.reshape(len(keys), *_row_shape(table, rows))


def check_fit(table: Any, keys: str | NDArray[Any], rows: Kind, path: str) -> None:
    """That the table takes such rows, and these keys or keys of this dtype. `replace` would find out too late."""
    own_keys, own_rows = export(table)
    ours = STRINGS if own_rows.dtype == object else (own_rows.dtype.name, own_rows.shape[1:])
    if ours != rows:
        raise UsageError(
            f"the rows of {path!r} are {ours[0]} {ours[1]} here, and {rows[0]} {rows[1]} in the checkpoint"
        )
    if isinstance(keys, str):
        fits = keys == own_keys.dtype.name
    else:
        limits = np.iinfo(own_keys.dtype) if own_keys.dtype.kind in "iu" else None
        fits = limits is not None and limits.min <= int(keys.min(initial=0)) <= int(keys.max(initial=0)) <= limits.max
    if not fits:
        raise UsageError(f"the keys of {path!r} are {own_keys.dtype.name} here, which cannot hold the checkpoint's")


def replace(table: Any, keys: Any, rows: Any) -> None:
    table.remove(export(table)[0])
    if len(keys):
        table.insert(keys, rows)


def _row_shape(table: Any, rows: NDArray[Any]) -> tuple[int, ...]:
    return tuple(getattr(table, "_value_shape", rows.shape[1:]))
