"""Choosing the backend that a STORE argument names. Each is imported only when it is used."""

import os

from ckptfs.errors import UsageError
from ckptfs.store.backends.interface import DEFAULT_DEADLINE, Backend
from ckptfs.system.paths import is_local


def connect(store: str, endpoint: str | None = None, deadline: float = DEFAULT_DEADLINE) -> Backend:
    """The backend for `s3://bucket/prefix` or a local directory."""
    if not is_local(store):
        from ckptfs.store.backends.s3 import S3Backend

        return S3Backend(store, endpoint, deadline)
    if endpoint:
        raise UsageError(f"an endpoint is given, but the store {store} is a local directory: did you mean s3://...?")
    from ckptfs.store.backends.directory import DirectoryBackend

    return DirectoryBackend(os.path.abspath(os.path.expanduser(store)), deadline)
