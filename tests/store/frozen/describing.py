"""All that a user can get out of a store, as plain values."""

import hashlib

import numpy as np

from ckptfs.adapters.sources import blocks
from ckptfs.operations.view import view_of
from ckptfs.store.log.entries import File, Symlink, pack_path, walk

PREFIX = "prefix"
EXTERNAL = {"old/hidden.bin": b"hidden", "old/changed.bin": b"changed", "old/left.bin": b"left"}


def put_external_objects(client, bucket):
    """Their time is part of what a mark names, and MinIO lets a client set it."""
    for key, data in EXTERNAL.items():
        headers = {"X-Minio-Source-Mtime": "2026-01-01T00:00:00Z"}
        client._put_object(bucket, f"{PREFIX}/{key}", data, headers)
        assert client.stat_object(bucket, f"{PREFIX}/{key}").last_modified.year == 2026


def digest(source):
    return hashlib.sha256(b"".join(blocks(source))).hexdigest()[:24]


def describe(store):
    view = view_of(store)

    def entry_of(entry):
        if isinstance(entry, File):
            whole = entry.last_whole and digest(store.open(entry.last_whole))
            return [digest(store.open(entry.content)), entry.mode, entry.mtime_ns, entry.pinned, whole]
        return entry.target.decode() if isinstance(entry, Symlink) else entry.mode

    steps = [step for model in view.models.names(view.runs) for step in view.models.steps(view.runs, model)]
    return {
        "runs": {ascii(pack_path(path)): entry_of(entry) for path, entry in walk(view.runs)},
        "history": [[ascii(old.path), old.until, *entry_of(old.file)] for old in store.log.state.history],
        "steps": {f"{step.model}/{step.name}": [step.complete, dict(step.metadata)] for step in steps},
        "tensors": {
            f"{step.model}/{step.name}/{group}/{name}": f"{array.dtype} {array.shape} {digest(array.open())}"
            for step in steps
            for group in step.grouping.groups
            for name, array in step.arrays(group).items()
        },
    }


def plain_values():
    """What the Python API saved, beside a table."""
    return {"w": np.arange(6, dtype=np.float32).reshape(2, 3), 7: (1.5, None, "é", b"\xff"), "set": {1}, "n": 2**70}


def table_columns(step):
    keys, rows = np.arange(300, dtype=np.int64) << 33, np.arange(1200, dtype=np.float32).reshape(300, 4)
    rows[::50] += step
    return (keys, rows), (keys[::2], -rows[::2])
