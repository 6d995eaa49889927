"""The envelope of every metadata object: MessagePack, compressed, behind its own hash."""

from typing import TypeVar

import msgspec
import zstandard
from blake3 import blake3

from ckptfs.errors import Damaged
from ckptfs.store.backend import Backend, Bytes

T = TypeVar("T")

DIGEST_SIZE = 32
READ_ATTEMPTS = 3  # bytes that were damaged on the way come right at another try


def digest_of(data: Bytes) -> bytes:
    return blake3(data).digest()


def dump(value: object) -> bytes:
    return zstandard.compress(msgspec.msgpack.encode(value), 1)


def load(data: Bytes, kind: type[T]) -> T:
    return msgspec.msgpack.decode(zstandard.decompress(data), type=kind)


def seal(value: object) -> bytes:
    body = dump(value)
    return digest_of(body) + body


def unseal(data: Bytes, kind: type[T]) -> T | None:
    """None if the bytes are damaged."""
    body = memoryview(data)[DIGEST_SIZE:]
    return load(body, kind) if digest_of(body) == data[:DIGEST_SIZE] else None


def fetch(backend: Backend, key: str, kind: type[T], deadline: float | None = None) -> T | None:
    """The sealed object at `key`, or None if there is none."""
    for _ in range(READ_ATTEMPTS):
        data = backend.get(key, deadline=deadline)
        if data is None:
            return None
        if (value := unseal(data, kind)) is not None:
            return value
    raise Damaged(f"{backend.url}/{key} is damaged: restore it from a backup or an earlier version of the object")
