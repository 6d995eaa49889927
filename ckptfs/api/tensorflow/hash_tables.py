"""TensorFlow's mutable hash tables, and others with their `export`, `insert` and `remove`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptfs.errors import UsageError

Kind = tuple[str, tuple[int, ...]]  # the dtype and the shape of a row
STRINGS: Kind = "object", ()


def export(table: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    keys, rows = map(np.asarray, table.export())
    if not _is_dense(table):
        return keys, rows.reshape(len(keys), *_row_shape(table, rows))
    used = ~_is_sentinel(table, keys)
    keys, rows = keys[used].reshape(-1, *_sentinels(table)[0].shape), rows[used].reshape(-1, *_row_shape(table, rows))
    # An update of a key that lies behind a deleted bucket leaves it in the table twice.
    distinct = _distinct(keys)
    return (keys, rows) if len(distinct) == len(keys) else (distinct, np.asarray(table.lookup(distinct)))


def check_fit(table: Any, keys: NDArray[Any], rows: Kind, path: str) -> None:
    """Checks that the table takes these keys and such rows. `replace` would find out too late."""
    _check_kinds(table, keys, rows, path)
    if len(keys) and keys.shape[1:] != (shape := _sentinels(table)[0].shape if _is_dense(table) else ()):
        raise UsageError(f"a key of {path!r} has the shape {shape} here, and {keys.shape[1:]} in the checkpoint")
    if _is_dense(table) and (taken := keys[_is_sentinel(table, keys)].tolist()):
        raise UsageError(f"{path!r} cannot take the checkpoint's key {taken[0]!r:.80}: it is its empty or deleted key")


def replace(table: Any, keys: Any, rows: Any) -> None:
    if _is_dense(table):  # `remove` would leave the second copy of a key, and use up the empty buckets
        old_keys, old_rows = map(np.asarray, table.export())
        set_buckets(table, np.broadcast_to(_sentinels(table)[0].reshape(-1), old_keys.shape), old_rows)
    else:
        table.remove(export(table)[0])
    if len(keys):
        rows = np.asarray(rows)
        table.insert(keys, rows.reshape(len(keys), *_row_shape(table, rows)))


def check_buckets(table: Any, keys: NDArray[Any], rows: Kind, path: str) -> None:
    """Checks that `set_buckets` gives the table that was saved."""
    if _is_dense(table):
        _check_kinds(table, keys, rows, path)
        others = keys[~_is_sentinel(table, keys)] if keys.shape[1:] == (_sentinels(table)[0].size,) else keys
        # Another table's sentinels would be a fifth of the buckets or more.
        if len(others) < len(keys) and len(others) - len(_distinct(others)) <= len(keys) // 5:
            return
    raise UsageError(f"{path!r} was saved as buckets: load it into a DenseHashTable with its empty and deleted keys")


def set_buckets(table: Any, keys: Any, rows: Any) -> None:
    import tensorflow

    keys, rows = tensorflow.constant(keys, table.key_dtype), tensorflow.constant(rows, table.value_dtype)
    tensorflow.raw_ops.LookupTableImportV2(table_handle=table.resource_handle, keys=keys, values=rows)


def _is_dense(table: Any) -> bool:
    """A DenseHashTable exports its buckets, used or not, with an axis added to scalars."""
    return hasattr(table, "_empty_key")


def _check_kinds(table: Any, keys: NDArray[Any], rows: Kind, path: str) -> None:
    own_keys, own_rows = map(np.asarray, table.export())
    ours = STRINGS if own_rows.dtype == object else (own_rows.dtype.name, _row_shape(table, own_rows))
    if rows not in (ours, (ours[0], ours[1] or (1,))):
        raise UsageError(
            f"the rows of {path!r} are {ours[0]} {ours[1]} here, and {rows[0]} {rows[1]} in the checkpoint"
        )
    if own_keys.dtype.kind in "iu" and keys.dtype.kind in "iu":
        limits = np.iinfo(own_keys.dtype)
        fits = limits.min <= int(keys.min(initial=0)) <= int(keys.max(initial=0)) <= limits.max
    else:
        fits = own_keys.dtype == keys.dtype
    if not fits:
        raise UsageError(f"the keys of {path!r} are {own_keys.dtype.name} here, which cannot hold the checkpoint's")


def _sentinels(table: Any) -> list[NDArray[Any]]:
    import tensorflow

    given = (tensorflow.convert_to_tensor(key, table.key_dtype) for key in (table._empty_key, table._deleted_key))
    return [np.asarray(key.numpy(), table.key_dtype.as_numpy_dtype) for key in given]


def _is_sentinel(table: Any, keys: NDArray[Any]) -> NDArray[np.bool_]:
    empty, deleted = ((keys.reshape(-1, key.size) == key.reshape(-1)).all(axis=1) for key in _sentinels(table))
    return np.asarray(empty | deleted)


def _distinct(keys: NDArray[Any]) -> NDArray[Any]:
    if keys.dtype == object and keys.ndim > 1:  # which NumPy does not sort by row
        return np.array(list(set(map(tuple, keys))), object).reshape(-1, *keys.shape[1:])
    return np.unique(keys, axis=0 if keys.ndim > 1 else None)


def _row_shape(table: Any, rows: NDArray[Any]) -> tuple[int, ...]:
    return tuple(getattr(table, "_value_shape", rows.shape[1:]))
