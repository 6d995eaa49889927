"""Local directories: where the cache is, and which may not lie inside which."""

import os

import platformdirs

from ckptfs.errors import UsageError


def default_cache_dir() -> str:
    return os.environ.get("CKPTFS_CACHE_DIR") or platformdirs.user_cache_dir("ckptfs")


def is_local(location: str) -> bool:
    """Return whether a STORE or a destination is a local path. A mistyped URL raises UsageError."""
    if location.startswith("s3://"):
        return False
    if "://" in location or location.lower().startswith("s3:") or not location:
        raise UsageError("give s3://bucket/prefix or a local path; a server goes in --endpoint-url")
    return True


def is_inside(path: str, directory: str) -> bool:
    """Return whether `path` is `directory` or below it. False if either is a URL."""
    local = os.path.isabs(path) and os.path.isabs(directory)
    return local and os.path.join(os.path.realpath(path), "").startswith(os.path.join(os.path.realpath(directory), ""))


def refuse_inside(store: str, path: str, what: str) -> None:
    if is_inside(path, store):
        raise UsageError(f"the store {store} may not contain {what}, {path}: move one of them")
