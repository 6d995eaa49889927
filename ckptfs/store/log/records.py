"""The envelope of every metadata object: MessagePack, compressed, behind its own hash."""

from typing import TypeVar

import msgspec
from blake3 import blake3

from ckptfs.errors import Damaged, Refused
from ckptfs.store.backends.interface import Backend, Bytes
from ckptfs.store.log import compression

T = TypeVar("T")

DIGEST_SIZE = 32
READ_ATTEMPTS = 3  # bytes that were damaged on the way come right at another try


def digest_of(data: Bytes) -> bytes:
    return blake3(data).digest()


def dump(value: object) -> bytes:
    return compression.general(msgspec.msgpack.encode(value))


def load(data: Bytes, kind: type[T]) -> T:
    return msgspec.msgpack.decode(compression.decompress(data), type=kind)


def seal(value: object) -> bytes:
    body = dump(value)
    return digest_of(body) + body


def is_intact(sealed: Bytes) -> bool:
    return digest_of(memoryview(sealed)[DIGEST_SIZE:]) == sealed[:DIGEST_SIZE]


def unseal(sealed: Bytes, kind: type[T]) -> T:
    return load(memoryview(sealed)[DIGEST_SIZE:], kind)


def fetch_sealed(backend: Backend, key: str, deadline: float | None = None) -> bytes | None:
    """The intact object at `key`, or None if there is none."""
    for _ in range(READ_ATTEMPTS):
        data = backend.get(key, deadline=deadline)
        if data is None or is_intact(data):
            return data
    raise Damaged(f"{backend.url}/{key} is damaged: restore it from a backup or an earlier version of the object")


def parse(backend: Backend, key: str, sealed: bytes, kind: type[T]) -> T:
    try:
        return unseal(sealed, kind)
    except msgspec.ValidationError as error:
        raise Refused(f"{backend.url}/{key} was written by a newer ckptfs ({error}): upgrade ckptfs") from error


def fetch(backend: Backend, key: str, kind: type[T]) -> T | None:
    sealed = fetch_sealed(backend, key)
    return None if sealed is None else parse(backend, key, sealed, kind)
