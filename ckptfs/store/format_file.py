"""format.json, which marks a store and gives its identity, its format and the features that a program must know."""

import functools
import secrets
from collections.abc import Callable

import msgspec

from ckptfs.errors import Damaged, Refused
from ckptfs.store.backends.interface import ROOT, Backend
from ckptfs.store.log.records import READ_ATTEMPTS
from ckptfs.system.threads import run_in_thread

VERSION = 2
FEATURES = ("authors", "elections", "holds", "parents", "proposals", "repairs", "segments", "settings")
MARKER = f"{ROOT}format.json"


class Marker(msgspec.Struct, frozen=True):
    version: int
    id: str = ""
    features: tuple[str, ...] = ()

    @property
    def is_current(self) -> bool:
        return self.version == VERSION and set(self.features) == set(FEATURES)


NO_STORE = Marker(VERSION)


def read(backend: Backend, expected: Marker = NO_STORE) -> Marker:
    """The store's marker, which has no `id` if nothing was ever written to it."""
    get: Callable[[], bytes | None] = functools.partial(backend.get, MARKER)
    # It has no hash of its own, so news in it counts when it has come twice.
    second: Callable[[], bytes | None] = get if expected.id else run_in_thread(get).result
    seen: set[bytes | None] = set()
    for attempt in (get, second, *[get] * READ_ATTEMPTS):
        if (data := attempt()) == msgspec.json.encode(expected):
            return expected
        if data in seen:
            break
        seen.add(data)
    if data is None:
        return NO_STORE
    try:
        marker = msgspec.json.decode(data, type=Marker)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Damaged(f"{backend.url}/{MARKER} is not ckptfs's: check the store and --endpoint-url") from error
    if not 1 <= marker.version <= VERSION:
        raise Refused(f"{backend.url} has format {marker.version}, and this ckptfs knows {VERSION}: upgrade ckptfs")
    if unknown := sorted(set(marker.features) - set(FEATURES)):
        raise Refused(f"{backend.url} uses the feature {unknown[0]!r}, which this ckptfs lacks: upgrade ckptfs")
    return marker


def create(backend: Backend) -> Marker:
    """Make a new store, unless another writer just has."""
    new = Marker(VERSION, secrets.token_hex(16), FEATURES)
    return new if backend.create(MARKER, msgspec.json.encode(new)) else read(backend)


def upgrade(backend: Backend, old: Marker) -> Marker:
    """Keep older programs from opening the store. Those that have it open stop at its next commit."""
    new = Marker(VERSION, old.id, FEATURES)
    backend.put(MARKER, [msgspec.json.encode(new)])
    return new
