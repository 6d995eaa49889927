"""What ckptfs needs of an object store."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from ckptfs.errors import Refused

Bytes = bytes | memoryview

ROOT = ".ckptfs/"
SCRATCH = f"{ROOT}scratch/"
DEFAULT_DEADLINE = 120.0
BUCKET_NAME = re.compile(r"[\w.-]{3,255}", re.ASCII)


class Archived(Refused):
    """An object is in a storage class that cannot be read until it is restored."""


@dataclass(slots=True)
class Listed:
    """One entry of a listing."""

    key: str
    size: int
    modified: float  # by the store's clock
    etag: str = ""  # empty for a folder that is only the start of other keys
    mode: int = 0o644
    target: bytes = b""  # of a symbolic link


class Backend(Protocol):
    """The objects under one prefix.

    A call retries until its deadline, then raises Unavailable. It raises Refused if the server rejects the request.
    """

    url: str
    endpoint: str
    deadline: float

    def get(self, key: str, span: tuple[int, int] | None = None, deadline: float | None = None) -> bytes | None:
        """The object, or as much of (offset, length) as it has. None if there is no such object."""

    def put(self, key: str, parts: Sequence[Bytes]) -> None:
        """Store an object, whole or not at all."""

    def create(self, key: str, data: bytes) -> bool:
        """Store an object unless the key is taken. A lost reply can make it return False for one's own object."""

    def delete(self, key: str) -> None: ...

    def list(self, prefix: str, after: str = "", deadline: float | None = None) -> Iterator[Listed]:
        """The objects in the folder `prefix`, which ends in a slash, in order of key."""

    def list_external(self, prefix: str, deep: bool) -> Iterator[Listed]:
        """The objects and folders in the folder `prefix`, or if `deep` all objects below it. It may skip ROOT."""

    def get_external(self, key: str, etag: str, span: tuple[int, int]) -> bytes | None:
        """As `get`, and None if the object has another ETag."""

    def delete_external(self, key: str, etag: str) -> bool:
        """Delete an object if it still has this ETag, and say whether it had."""

    def now(self) -> float:
        """Return the time by the store's clock."""

    def check_retention(self) -> None:
        """Raise Refused if the store is set to delete or archive what ckptfs writes."""

    def may_have_pools(self, empty_key: str) -> bool:
        """Whether the server answers, for this empty object, as a MinIO with several pools does."""
