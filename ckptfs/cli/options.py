"""The arguments and options that several commands share."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from ckptfs import control
from ckptfs.errors import NotFound, UsageError

if TYPE_CHECKING:
    from ckptfs.store.store import Store


class _Quantity(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    def __init__(self, name: str, units: Mapping[str, int], example: str) -> None:
        self.name, self._units, self._example = name, units, example

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        match = re.fullmatch(r"\s*(\d+\.?\d*)\s*([a-z]*)\s*", str(value).lower())
        if match and float(match[1]) == 0:
            return 0.0
        if not match or match[2] not in self._units:
            self.fail(f"{value!r} is not a {self.name} with its unit, such as {self._example}", param, ctx)
        return float(match[1]) * self._units[match[2]]


_BYTE_UNITS = {letter + end: 1024**power for power, letter in enumerate("kmgt", 1) for end in ("", "b", "ib")}
SIZE = _Quantity("size", {"b": 1, **_BYTE_UNITS}, "500M or 20G")
DURATION = _Quantity("duration", {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}, "30s, 10m, 1h or 7d")


@dataclass(frozen=True)
class Access:
    """How to reach a store."""

    endpoint: str | None
    cache_dir: str | None
    cache_size: int
    deadline: float

    def open(self, store: str, endpoint: str | None = None) -> "Store":
        from ckptfs.store.store import open_store

        return open_store(
            store,
            endpoint or self.endpoint,
            cache_dir=self.cache_dir,
            cache_size=self.cache_size,
            deadline=self.deadline,
        )

    @contextmanager
    def reading(self, store: str) -> Iterator["Store"]:
        """The store, or the one that is mounted there."""
        endpoint = None
        if control.is_mountpoint(store):
            status = control.ask(store, "status")
            store, endpoint = status["store"], status["endpoint"]
        with self._opened(store, endpoint, existing=True) as opened:
            yield opened

    @contextmanager
    def writing(self, store: str, existing: bool = True) -> Iterator["Store"]:
        refuse_mountpoint(store)
        with self._opened(store, None, existing) as opened:
            yield opened

    @contextmanager
    def _opened(self, store: str, endpoint: str | None, existing: bool) -> Iterator["Store"]:
        opened = self.open(store, endpoint)
        try:
            if existing and not opened.id and not opened.plain.probe():
                raise NotFound(f"{store} is neither a store nor a mountpoint: nothing was ever saved there")
            yield opened
        finally:
            opened.close()


def refuse_mountpoint(store: str) -> None:
    if "://" not in store and (mountpoint := control.mountpoint_of(store)):
        raise UsageError(f"{mountpoint} is a mountpoint: name its store, which `ckptfs status` shows")


def store_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that make an Access, which the command gets as `access`."""

    @click.option("--endpoint-url", metavar="URL", help="The S3 server.  [default: AWS_ENDPOINT_URL, or Amazon's]")
    @click.option("--cache-dir", metavar="DIR", help="For cached and unsent data.  [default: ~/.cache/ckptfs]")
    @click.option("--cache-size", type=SIZE, default="20G", help="The most that the cache holds.")
    @click.option("--deadline", type=DURATION, default="120s", help="How long a failing request is retried.")
    @functools.wraps(command)
    def with_access(
        endpoint_url: str | None, cache_dir: str | None, cache_size: float, deadline: float, **others: Any
    ) -> None:
        if deadline < 1:
            raise UsageError("--deadline must be at least 1s")
        command(access=Access(endpoint_url, cache_dir, int(cache_size), deadline), **others)

    return with_access
