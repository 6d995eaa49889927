"""The AWS settings of this process: where a bucket is, and the keys for it.

botocore takes longer to import than most commands take to run, so it is asked only if the environment is not enough.
"""

import os
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import urllib3

from ckptfs.errors import Refused, UsageError

CREDENTIALS_CURE = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"

_FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}
_DOMAINS = {"cn": "amazonaws.com.cn", "eusc": "amazonaws.eu"}  # by the start of the region
# With no dot, which a wildcard certificate would not cover.
_HOST_LABEL = re.compile(r"[a-z0-9][a-z0-9-]{1,61}[a-z0-9]")


@dataclass(frozen=True)
class Settings:
    """The region, endpoint and addressing of a bucket, from the environment and the AWS profile."""

    endpoint: str  # empty for Amazon's
    region: str
    addressing_style: str
    ca_bundle: str

    def locate(self, bucket: str) -> tuple[str, str, str]:
        """Return the scheme, the host, and the path that goes before each key."""
        domain = _DOMAINS.get(self.region.partition("-")[0], "amazonaws.com")
        scheme, _, rest = (self.endpoint or f"https://s3.{self.region}.{domain}").partition("://")
        host, slash, path = rest.partition("/")
        host = host.removesuffix(":443" if scheme == "https" else ":80")  # a reverse proxy drops it, and it is signed
        in_host = self.addressing_style == "virtual" or (self.addressing_style != "path" and not self.endpoint)
        if in_host and _HOST_LABEL.fullmatch(bucket):
            return scheme, f"{bucket}.{host}", f"{slash}{path}/"
        return scheme, host, f"{slash}{path}/{bucket}/"


def read_settings(endpoint: str | None) -> Settings:
    profile, service = _read_profile()
    s3 = profile.get("s3")
    if not endpoint and _variable("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS").lower() != "true":
        endpoint = _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
        endpoint = endpoint or service.get("endpoint_url") or profile.get("endpoint_url")
    region = _variable("AWS_REGION", "AWS_DEFAULT_REGION") or profile.get("region") or "us-east-1"
    if not is_region(region):
        raise UsageError(f"{region!r} is not a region: check AWS_REGION and the profile")
    return Settings(
        _checked_endpoint(endpoint) if endpoint else "",
        region,
        s3.get("addressing_style", "") if isinstance(s3, dict) else "",
        _variable("AWS_CA_BUNDLE") or profile.get("ca_bundle", ""),
    )


def is_region(text: str) -> bool:
    return bool(re.fullmatch(r"[\w.:-]+", text, re.ASCII))


class Keys(NamedTuple):
    """The AWS keys that sign a request."""

    access_key: str
    secret_key: str
    token: str


class Credentials:
    """Finds the AWS keys. It searches only once: where there are none, each search waits for a timeout."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._source: Callable[[], Keys | None] | None = None

    def keys(self) -> Keys | None:
        """Return the current keys. Call it for each request, because botocore renews those that expire."""
        with self._lock:
            source = self._source = self._source or _find_keys()
        return source()

    def forget(self) -> None:
        """Search again next time: a login tool may have rewritten the credentials file, which botocore reads once."""
        with self._lock:
            self._source = None


def _find_keys() -> Callable[[], Keys | None]:
    if (access_key := _variable("AWS_ACCESS_KEY_ID")) and (secret_key := _variable("AWS_SECRET_ACCESS_KEY")):
        keys = _checked_keys(access_key, secret_key, _variable("AWS_SECURITY_TOKEN", "AWS_SESSION_TOKEN"))
        return lambda: keys
    import botocore.exceptions
    import botocore.session

    def ask(question: Callable[[], Any]) -> Any:
        try:
            return question()
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError, RuntimeError, OSError) as error:
            raise Refused(f"cannot get credentials ({' '.join(str(error).split())}): {CREDENTIALS_CURE}") from error

    def current() -> Keys:
        frozen = ask(found.get_frozen_credentials)
        return _checked_keys(frozen.access_key, frozen.secret_key, frozen.token or "")

    found = ask(botocore.session.get_session().get_credentials)
    return current if found else lambda: None


def _checked_keys(*parts: str) -> Keys:
    """Clean and check the keys. One that was read from a file often ends in a newline."""
    keys = Keys(*map(str.strip, parts))
    if not all(part.isascii() and part.isprintable() for part in keys):
        raise Refused(f"the credentials have a character that no key has: {CREDENTIALS_CURE}")
    return keys


def _variable(*names: str) -> str:
    return next(filter(None, map(os.environ.get, names)), "")


def _read_profile() -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the AWS profile, and the S3 settings in the `services` section that it names."""
    paths = (os.path.expanduser(os.path.expandvars(_variable(name) or path)) for name, path in _FILES.items())
    if not (_variable("AWS_PROFILE", "AWS_DEFAULT_PROFILE") or any(map(os.path.isfile, paths))):
        return {}, {}
    import botocore.exceptions
    import botocore.session

    session, cure = botocore.session.get_session(), "check AWS_PROFILE and the files in ~/.aws"
    try:
        profile = session.get_scoped_config()
    except botocore.exceptions.BotoCoreError as error:
        raise Refused(f"{error}: {cure}") from error
    if "services" not in profile:
        return profile, {}
    if (services := session.full_config.get("services", {}).get(profile["services"])) is None:
        raise Refused(f"the profile names the services section {profile['services']!r}, which is missing: {cure}")
    return profile, services.get("s3") or {}


def _checked_endpoint(endpoint: str) -> str:
    try:
        url = urllib3.util.parse_url(endpoint)
    except urllib3.exceptions.LocationParseError:
        url = urllib3.util.Url()
    if url.scheme not in ("http", "https") or not url.host or url.auth or "?" in endpoint or "#" in endpoint:
        raise UsageError("the endpoint must look like https://HOST or http://HOST:PORT, with no password in it")
    return url.url.rstrip("/")
