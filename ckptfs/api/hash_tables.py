"""TensorFlow's mutable hash tables, and others with their `export`, `insert` and `remove`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptfs.errors import UsageError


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


def check_fit(table: Any, dtype: str, shape: tuple[int, ...], path: str) -> None:
    """That the table takes rows of this dtype and shape."""
    rows = export(table)[1]
    if rows.dtype != object and (rows.dtype.name, rows.shape[1:]) != (dtype, shape):
        ours = f"{rows.dtype.name} {rows.shape[1:]}"
        raise UsageError(f"the rows of {path!r} are {ours} here, and {dtype} {shape} in the checkpoint")


def replace(table: Any, keys: Any, rows: Any) -> None:
    table.remove(export(table)[0])
    if len(keys):
        table.insert(keys, rows)


def _row_shape(table: Any, rows: NDArray[Any]) -> tuple[int, ...]:
    return tuple(getattr(table, "_value_shape", rows.shape[1:]))
