"""The options that several commands share."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import click

from ckptfs.cli.access import Access
from ckptfs.errors import UsageError


class _Quantity(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """An option's value that is a number with a unit."""

    def __init__(self, name: str, units: Mapping[str, int], example: str) -> None:
        self.name, self._units, self._example = name, units, example

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        match = re.fullmatch(r"\s*(\d{1,15}(?:\.\d*)?)\s*([a-z]*)\s*", str(value).lower())
        if match and float(match[1]) == 0:
            return 0.0
        if not match or match[2] not in self._units:
            self.fail(f"{value!r} is not a {self.name} with its unit, such as {self._example}", param, ctx)
        return float(match[1]) * self._units[match[2]]


_BYTE_UNITS = {letter + end: 1024**power for power, letter in enumerate("kmgt", 1) for end in ("", "b", "ib")}
SIZE = _Quantity("size", {"b": 1, **_BYTE_UNITS}, "500M or 20G")
DURATION = _Quantity("duration", {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}, "30s, 10m, 1h or 7d")


def _only_one(_: click.Context, option: click.Parameter, values: tuple[Any, ...]) -> Any:
    if len(set(values)) > 1:
        raise UsageError(f"{option.opts[-1]} takes one value, and was given {len(set(values))}")
    return values[0] if values else None


# For an option whose repeats would seem to add up. click would keep the last.
single_option = functools.partial(click.option, multiple=True, callback=_only_one)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
grace_option = click.option(
    "--grace", type=DURATION, help="Set, for the whole store, how long deleted and replaced files stay.  [at first: 1d]"
)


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
