"""Signed S3 requests, retried until a deadline.

botocore's client is slow to build, hashes each body and has retries of its own. So the requests go through urllib3.
"""

import base64
import dataclasses
import hashlib
import logging
import random
import re
import socket
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from email.utils import parsedate_to_datetime
from urllib.parse import quote, unquote, urlencode
from xml.etree import ElementTree

import urllib3

from ckptfs.errors import Refused, Unavailable, UsageError
from ckptfs.store.backends.aws_settings import CREDENTIALS_CURE, Credentials, Keys, is_region, read_settings
from ckptfs.store.backends.interface import Archived, Bytes
from ckptfs.store.backends.s3_signature import signed

log = logging.getLogger(__name__)

Response = urllib3.BaseHTTPResponse

# 520 and above come from the networks in front of some stores.
_RETRIED_STATUSES = {408, 409, 429, 500, 502, 503, 504, *range(520, 525)}
RETRIED_CODES = {
    "BadDigest",
    "IncompleteBody",
    "InternalError",
    "KMS.ThrottlingException",
    "RequestLimitExceeded",
    "RequestTimeout",
    "RequestTimeTooSkewed",
    "ServiceUnavailable",
    "SlowDown",
    "Throttling",
    "ThrottlingException",
    "XAmzContentChecksumMismatch",
}
_CREDENTIAL_CODES = {
    "ExpiredToken",
    "InvalidAccessKeyId",
    "InvalidToken",
    "InvalidTokenId",
    "SignatureDoesNotMatch",
    "TokenRefreshRequired",
}
# Python's timeout covers a whole send, so a large body on a slow link has to go out in blocks.
_SEND_BLOCK = 1 << 20
_SILENT_SECONDS = 10.0  # of retries
_FIRST_CONTACT = 4.0  # a mistyped endpoint should not take the whole deadline to show
_MINIO_NODE = re.compile(r"[0-9a-f]{64}")
# In a key these are names like any other. Unescaped, urllib3 would resolve them, and reach another object.
_DOTS = re.compile(r"(?<=/)\.\.?(?=/|$)")


class S3Requests:
    """Requests to one bucket."""

    def __init__(self, bucket: str, endpoint: str | None) -> None:
        if bucket.endswith("--x-s3"):  # the log is read in order of key
            raise UsageError(f"{bucket} is a directory bucket, which lists in no order: use a general purpose bucket")
        self.bucket = bucket
        self._settings = read_settings(endpoint)
        self.endpoint = self._settings.endpoint
        self._credentials = Credentials()
        self._clock_offset = time.time() - time.monotonic()
        self._warned_until = 0.0
        self._round_trip = 0.0  # of the last short answer; 0 until the server has answered
        self.is_minio = False
        scheme, host, _ = self._settings.locate(bucket)
        self._pool = _connection_pool(scheme, host, self._settings.ca_bundle)

    def now(self) -> float:
        return time.monotonic() + self._clock_offset

    def send(
        self,
        method: str,
        key: str,
        deadline: float,
        *,
        query: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        body: Sequence[Bytes] = (),
        accept: Sequence[int] = (),
    ) -> Response:
        """Send a request with retries. Return the response if it is a success or its status is in `accept`."""
        began = time.monotonic()
        end, pause, renewed = began + deadline, 0.02, False
        while True:
            timeout = max(0.05, min(max(deadline / 4, 1.0, 3 * self._round_trip), end - time.monotonic()))
            region, keys = self._settings.region, self._credentials.keys()
            try:
                response = self._attempt(method, key, query or {}, headers or {}, body, keys, timeout)
            except (urllib3.exceptions.HTTPError, OSError) as error:
                if "CERTIFICATE_VERIFY_FAILED" in str(error):
                    cure = "name its authority's certificate in AWS_CA_BUNDLE"
                    raise Refused(f"the certificate of {self._server} is not trusted: {cure}") from error
                problem = _connection_problem(error)
                if not self._round_trip and _is_wrong_address(error):
                    end = min(end, began + _FIRST_CONTACT)
            else:
                status = response.status
                # The answer to a PUT has no body, unless it is an error that came after the status was sent.
                if status < 300 and not (method == "PUT" and b"<Error" in response.data):
                    return response
                document = document_of(response)
                code = quote(document.findtext("{*}Code") or "")
                problem = f"it answers {status} {code}".rstrip()
                self._learn_region(response, document)
                if code in _CREDENTIAL_CODES or (status == 403 and not keys and status not in accept):
                    self._credentials.forget()
                    if renewed or self._credentials.keys() == keys:
                        raise self._credentials_refusal(keys, code)
                    renewed = True
                elif region == self._settings.region and not _is_passing(status, code, accept):
                    if status in accept and code != "NoSuchBucket":
                        return response
                    raise self._refusal(method, key, headers or {}, response)
            if time.monotonic() + pause >= end:
                raise Unavailable(f"cannot reach {self._server}: {problem}; check the server and --endpoint-url")
            if time.monotonic() > max(began + _SILENT_SECONDS, self._warned_until):
                self._warned_until, left = end, end - time.monotonic()
                log.warning("cannot reach %s: %s; trying for %.0f s more", self._server, problem, left)
            time.sleep(pause * random.SystemRandom().uniform(0.5, 1))  # the global generator is the job's
            pause = min(2 * pause, 2.0, deadline / 8)

    @property
    def _server(self) -> str:
        return self.endpoint or f"S3 in {self._settings.region}"

    def _attempt(
        self,
        method: str,
        key: str,
        query: Mapping[str, str],
        headers: Mapping[str, str],
        body: Sequence[Bytes],
        keys: Keys | None,
        timeout: float,
    ) -> Response:
        settings, began = self._settings, time.monotonic()
        scheme, host, base = settings.locate(self.bucket)
        path, parameters = base + quote(key), urlencode(sorted(query.items()), quote_via=quote)
        headers = {**headers, "Host": host}
        if method in ("PUT", "POST"):
            headers["Content-Length"] = str(sum(map(len, body)))
        target = _DOTS.sub(lambda dots: "%2E" * len(dots[0]), path) + (parameters and f"?{parameters}")
        response = self._pool.urlopen(
            method,
            f"{scheme}://{host}{target}",
            body=_blocks(body) if body else None,
            headers=signed(method, path, parameters, headers, keys, settings.region, self.now()) if keys else headers,
            timeout=timeout,
            retries=False,
            redirect=False,
            decode_content=False,
        )
        self._set_clock(response.headers.get("Date", ""), began)
        if not self._round_trip or sum(map(len, (*body, response.data))) < _SEND_BLOCK:
            self._round_trip = time.monotonic() - began
        # A reverse proxy replaces the name of the server, and passes on that of the node.
        node = response.headers.get("x-amz-id-2", "")
        self.is_minio = response.headers.get("Server", "").startswith("MinIO") or bool(_MINIO_NODE.fullmatch(node))
        return response

    def _set_clock(self, date: str, began: float) -> None:
        """Adjust to the server's clock.

        Date has whole seconds, from any moment since `began`, so small offsets are ignored.
        """
        try:
            told = parsedate_to_datetime(date).timestamp()
        except ValueError:
            return
        if not began + self._clock_offset - 5 < told < self.now() + 1:
            self._clock_offset = told + 0.5 - time.monotonic()

    def _learn_region(self, response: Response, document: ElementTree.Element) -> None:
        region = response.headers.get("x-amz-bucket-region") or document.findtext("{*}Region") or ""
        if response.status in (301, 302, 307, 400) and is_region(region):
            self._settings = dataclasses.replace(self._settings, region=region)

    def _credentials_refusal(self, keys: Keys | None, code: str) -> Refused:
        if not keys:
            return Refused(f"no credentials were found for the bucket {self.bucket}: {CREDENTIALS_CURE}")
        return Refused(f"{self._server} rejects the credentials ({code}): {CREDENTIALS_CURE}")

    def _refusal(self, method: str, key: str, headers: Mapping[str, str], response: Response) -> Refused:
        status, document = response.status, document_of(response)
        code, message = quote(document.findtext("{*}Code") or ""), document.findtext("{*}Message") or ""
        # The server's own words name the KMS key, the policy or the setting that is in the way.
        said = f"{code} {message[:400]!r}" if message else code
        if code == "NoSuchBucket":
            return Refused(f"the bucket {self.bucket} does not exist at {self._server}: create it, or check its name")
        if code == "InvalidObjectState":
            return Archived(f"{key!r} in the bucket {self.bucket} is archived: restore it from its storage class first")
        if code == "PermanentRedirect":
            cure = f"give the endpoint of its region, {self._settings.region}, or none"
            return Refused(f"the bucket {self.bucket} is not at {self._server}: {cure}")
        if status == 501 and "If-None-Match" in headers:
            return Refused(f"{self._server} has no If-None-Match ({said}): use a store with conditional writes")
        if status == 403:
            action = "read and list" if method == "GET" else "write to"
            return Refused(f"these credentials may not {action} the bucket {self.bucket} ({said}): check its policy")
        if not code:
            return Refused(f"{self._server} answers {status} and is no S3 server: check --endpoint-url and its port")
        return Refused(f"{self._server} refuses a {method} in the bucket {self.bucket}: {status} {said}")


def document_of(response: Response) -> ElementTree.Element:
    """Parse the XML of a response. A missing or garbled body counts as an error with no code."""
    try:
        return ElementTree.fromstring(response.data.strip())  # a slow answer is kept alive with spaces
    except (ElementTree.ParseError, LookupError, ValueError):  # the last two for an unknown encoding
        return ElementTree.Element("Error")


def content_md5(parts: Sequence[Bytes]) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    for part in parts:
        digest.update(part)
    return base64.b64encode(digest.digest()).decode()


def is_utf8(key: str) -> bool:
    """Return whether a name can be an S3 key. Keys must be UTF-8, and file names need not be."""
    return not any("\ud800" <= char <= "\udfff" for char in key)


def _is_passing(status: int, code: str, accept: Sequence[int]) -> bool:
    # A 404 that is not S3's comes from a proxy, and must not pass for the end of the log.
    unexplained = not code and (status == 404 or status < 300)
    return unexplained or code in RETRIED_CODES or (status in _RETRIED_STATUSES and status not in accept)


def _connection_pool(scheme: str, host: str, ca_bundle: str) -> urllib3.PoolManager:
    context = None
    if scheme == "https":  # left to urllib3, every new connection would parse all the certificates again
        context = urllib3.util.create_urllib3_context()
        try:
            context.load_verify_locations(ca_bundle) if ca_bundle else context.load_default_certs()
        except OSError as error:
            raise UsageError(f"AWS_CA_BUNDLE names {ca_bundle}, which is not a file of certificates") from error
    proxy = urllib.request.getproxies().get(scheme)
    if not proxy or urllib.request.proxy_bypass(host):
        return urllib3.PoolManager(maxsize=64, ssl_context=context)
    try:
        url = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
        headers = urllib3.make_headers(proxy_basic_auth=url.auth and unquote(url.auth))
        return urllib3.ProxyManager(url.url, proxy_headers=headers, maxsize=64, ssl_context=context)
    except ValueError as error:
        raise UsageError(f"{scheme.upper()}_PROXY must look like http://HOST:PORT") from error


def _is_wrong_address(error: Exception) -> bool:
    """Return whether the error is a refused connection, an unknown host, or https:// to an http:// server."""
    cause = error.original_error if isinstance(error, urllib3.exceptions.ProxyError) else error
    return isinstance(cause.__cause__, ConnectionRefusedError | socket.gaierror) or "WRONG_VERSION" in str(error)


def _connection_problem(error: Exception) -> str:
    problems = {
        urllib3.exceptions.ProxyError: "the proxy that the environment names does not connect to it",
        urllib3.exceptions.SSLError: "the TLS connection failed",
        urllib3.exceptions.NameResolutionError: "its name is unknown",
        urllib3.exceptions.NewConnectionError: "nothing accepts the connection",
        urllib3.exceptions.TimeoutError: "it does not answer in time",
    }
    return next((text for kind, text in problems.items() if isinstance(error, kind)), "the connection broke")


def _blocks(body: Sequence[Bytes]) -> Iterator[Bytes]:
    for part in body:
        for start in range(0, len(part), _SEND_BLOCK):
            yield memoryview(part)[start : start + _SEND_BLOCK]
