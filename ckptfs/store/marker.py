"""format.json, which marks a store and gives its version, and the checks before a first write."""

import functools
import secrets
from collections.abc import Callable

import msgspec

from ckptfs.errors import Damaged, Refused
from ckptfs.store.aside import aside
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
    get: Callable[[], bytes | None] = functools.partial(backend.get, MARKER, deadline=deadline)
    # It has no hash of its own, so news in it counts when it has come twice.
    second: Callable[[], bytes | None] = get if expected else aside(get).result
    seen: set[bytes | None] = set()
    for read in (get, second, *[get] * READ_ATTEMPTS):
        if (data := read()) and expected and expected.encode() in data:
            return expected
        if data in seen:
            break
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
    retention, key = aside(backend.check_retention), SCRATCH + secrets.token_hex(16)
    racers = [aside(functools.partial(backend.create, key, b"%d" % racer)) for racer in range(_RACERS)]
    winners = sum(racer.result() for racer in racers)
    backend.delete(key)
    retention.result()
    if winners > 1:
        raise Refused(
            f"{backend.endpoint or backend.url} ignores If-None-Match, so two machines could overwrite each other's "
            "commits: use a store with conditional writes, or mount with --read-only"
        )
    new = secrets.token_hex(16)
    return known_id or (new if backend.create(MARKER, msgspec.json.encode(_Marker(VERSION, new))) else read_id(backend))
