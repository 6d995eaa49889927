"""format.json, which marks a store and gives its version, and the checks before a first write."""

import secrets
from concurrent.futures import ThreadPoolExecutor

import msgspec

from ckptfs.errors import Damaged, Refused
from ckptfs.store.backend import ROOT, Backend
from ckptfs.store.directory import SCRATCH
from ckptfs.store.records import READ_ATTEMPTS

VERSION = 1
MARKER = f"{ROOT}format.json"
_RACERS = 4


class _Marker(msgspec.Struct):
    version: int
    id: str = ""


def read_id(backend: Backend, expected: str = "", deadline: float | None = None) -> str:
    """The store's identity, or "" if nothing was ever written to it."""
    seen: set[bytes] = set()
    # It has no hash of its own, so news in it counts when it has come twice.
    while (data := backend.get(MARKER, deadline=deadline)) and data not in seen and len(seen) <= READ_ATTEMPTS:
        if expected and expected.encode() in data:
            return expected
        seen.add(data)
    if data is None:
        return ""
    try:
        marker = msgspec.json.decode(data, type=_Marker)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Damaged(f"{backend.url}/{MARKER} is not ckptfs's: check the store and --endpoint-url") from error
    if marker.version != VERSION:
        raise Refused(f"{backend.url} has format {marker.version}, and this ckptfs knows {VERSION}: upgrade ckptfs")
    return marker.id


def prepare_to_write(backend: Backend, known_id: str) -> str:
    """Refuse a store that would lose commits, create the store if it is new, and return its identity."""
    with ThreadPoolExecutor(_RACERS + 1) as pool:
        retention = pool.submit(backend.check_retention)
        key = SCRATCH + secrets.token_hex(16)
        winners = sum(pool.map(lambda racer: backend.create(key, b"%d" % racer), range(_RACERS)))
        backend.delete(key)
        retention.result()
    if winners > 1:
        raise Refused(
            f"{backend.endpoint or backend.url} ignores If-None-Match, so two machines could overwrite each other's "
            "commits: use a store with conditional writes, or mount with --read-only"
        )
    if not known_id:
        backend.create(MARKER, msgspec.json.encode(_Marker(VERSION, secrets.token_hex(16))))
    return known_id or read_id(backend)
