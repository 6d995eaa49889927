"""Signed S3 requests, retried until a deadline.

botocore's client is slow to build, hashes each body and has retries of its own. So it only finds credentials and signs.
"""

import functools
import os
import random
import re
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timezone
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urlencode, urlsplit
from xml.etree import ElementTree

import botocore.exceptions
import botocore.session
import urllib3
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest

from ckptfs.errors import Refused, Unavailable, UsageError
from ckptfs.store.backend import Bytes

Response = urllib3.BaseHTTPResponse

_RETRIED_STATUSES = {408, 409, 429, 500, 502, 503, 504}
_RETRIED_CODES = {
    "BadDigest",
    "ExpiredToken",
    "IncompleteBody",
    "RequestTimeout",
    "RequestTimeTooSkewed",
    "XAmzContentChecksumMismatch",
}
_CREDENTIAL_CODES = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "InvalidTokenId"}
_CREDENTIALS_CURE = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
# Python's timeout covers a whole send, so a large body on a slow link has to go out in blocks.
_SEND_BLOCK = 1 << 20
# In a key these are names like any other. Unescaped, urllib3 would resolve them, and reach another object.
_DOTS = re.compile(r"(?<=/)\.\.?(?=/|$)")


class S3Requests:
    """Requests to one bucket."""

    def __init__(self, bucket: str, endpoint: str | None) -> None:
        self.bucket = bucket
        self._session = botocore.session.get_session()
        try:
            profile = self._session.get_scoped_config()
        except botocore.exceptions.BotoCoreError as error:
            raise Refused(f"{error}: check AWS_PROFILE and the files in ~/.aws") from error
        setting = os.environ.get
        endpoint = endpoint or setting("AWS_ENDPOINT_URL_S3") or setting("AWS_ENDPOINT_URL")
        self.endpoint = _checked_endpoint(endpoint or profile.get("endpoint_url", ""))
        self._region: str = setting("AWS_REGION") or self._session.get_config_variable("region") or "us-east-1"
        self._clock_offset = time.time() - time.monotonic()
        self._pool = _connection_pool(self._url("", {}), self._session.get_config_variable("ca_bundle"))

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
        """The store's answer, if it is a success or its status is in `accept`."""
        end = time.monotonic() + deadline
        pause = 0.02
        while True:
            timeout = max(0.05, min(max(deadline / 4, 1.0), end - time.monotonic()))
            region = self._region
            try:
                response = self._attempt(method, self._url(key, query or {}), headers or {}, body, timeout)
            except urllib3.exceptions.SSLError as error:
                if "CERTIFICATE_VERIFY_FAILED" in str(error):
                    cure = "name its authority's certificate in AWS_CA_BUNDLE"
                    raise Refused(f"the certificate of {self._server} is not trusted: {cure}") from error
                problem = "the TLS connection failed"
            except (urllib3.exceptions.HTTPError, OSError) as error:
                problem = _connection_problem(error)
            else:
                if response.status < 300:
                    return response
                code = self._read_error(response)
                problem = f"it answers {response.status} {code}".rstrip()
                retried = response.status in _RETRIED_STATUSES or code in _RETRIED_CODES or region != self._region
                # A 404 that is not S3's comes from a proxy, and must not pass for the end of the log.
                retried |= response.status == 404 and not code
                if not retried:
                    if response.status in accept and code != "NoSuchBucket":
                        return response
                    raise Refused(self._refusal(method, response.status, code))
            if time.monotonic() + pause >= end:
                raise Unavailable(f"cannot reach {self._server}: {problem}; check the server and --endpoint-url")
            time.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, 2.0, deadline / 8)

    @property
    def _server(self) -> str:
        return self.endpoint or f"S3 in {self._region}"

    def _url(self, key: str, query: Mapping[str, str]) -> SplitResult:
        domain = f"s3.{self._region}.amazonaws.com{'.cn' if self._region.startswith('cn-') else ''}"
        if self.endpoint or "." in self.bucket:  # a dotted name is not covered by Amazon's certificate
            base = f"{self.endpoint or f'https://{domain}'}/{self.bucket}"
        else:
            base = f"https://{self.bucket}.{domain}"
        return urlsplit(f"{base}/{quote(key)}?{urlencode(sorted(query.items()), quote_via=quote)}")

    def _attempt(
        self, method: str, url: SplitResult, extra: Mapping[str, str], body: Sequence[Bytes], timeout: float
    ) -> Response:
        date = datetime.fromtimestamp(self.now(), timezone.utc)
        headers = {
            **extra,
            "Host": url.netloc,
            "x-amz-date": date.strftime("%Y%m%dT%H%M%SZ"),
            "x-amz-content-sha256": "UNSIGNED-PAYLOAD",
        }
        if method == "PUT":
            headers["Content-Length"] = str(sum(map(len, body)))
        if credentials := self._credentials():
            if credentials.token:
                headers["x-amz-security-token"] = credentials.token
            headers["Authorization"] = _authorization(
                method, url, headers, S3SigV4Auth(credentials, "s3", self._region)
            )
        response = self._pool.urlopen(
            method,
            _DOTS.sub(lambda dots: "%2E" * len(dots[0]), url.geturl()),
            body=_blocks(body) if body else None,
            headers=headers,
            timeout=timeout,
            retries=False,
            redirect=False,
            decode_content=False,
        )
        self._set_clock(response.headers.get("Date", ""))
        return response

    @functools.cached_property
    def _provider(self) -> Any:
        """Looked for once: with none to find, as for a public bucket, each search waits for the instance's service."""
        return self._session.get_credentials()

    def _credentials(self) -> Any:
        """Asked for at each request, because botocore renews those that expire. None makes the request anonymous."""
        try:
            return self._provider and self._provider.get_frozen_credentials()
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError, RuntimeError) as error:
            raise Refused(f"cannot get credentials ({' '.join(str(error).split())}): {_CREDENTIALS_CURE}") from error

    def _set_clock(self, date: str) -> None:
        """Date is cut to whole seconds and arrives late, so a small difference from it is no reason to adjust."""
        try:
            told = parsedate_to_datetime(date).timestamp()
        except ValueError:
            return
        if not -1 < self.now() - told < 5:
            self._clock_offset = told + 0.5 - time.monotonic()

    def _read_error(self, response: Response) -> str:
        """S3's code for the error. An answer that names the bucket's region corrects ours."""
        try:
            document = ElementTree.fromstring(response.data)
        except ElementTree.ParseError:
            document = ElementTree.Element("Error")
        if response.status in (301, 307, 400):
            region = response.headers.get("x-amz-bucket-region") or document.findtext("Region") or self._region
            self._region = quote(region, safe="")
        return quote(document.findtext("Code") or "")

    def _refusal(self, method: str, status: int, code: str) -> str:
        if code == "NoSuchBucket":
            return f"the bucket {self.bucket} does not exist at {self._server}: create it, or check its name"
        if code == "InvalidObjectState":
            return f"an object in the bucket {self.bucket} is archived: restore it from its storage class first"
        if code in _CREDENTIAL_CODES:
            return f"{self._server} rejects the credentials ({code}): {_CREDENTIALS_CURE}"
        if status == 403 and not self._credentials():
            vars(self).pop("_provider", None)  # they may be there at the next try
            return f"no credentials were found for the bucket {self.bucket}: {_CREDENTIALS_CURE}"
        if status == 403:
            action = "read and list" if method == "GET" else "write to"
            return f"these credentials may not {action} the bucket {self.bucket} ({code}): check its policy"
        if not code:
            return f"{self._server} answers {status} and is no S3 server: check --endpoint-url and its port"
        return f"{self._server} refuses a {method} in the bucket {self.bucket}: {status} {code}"


def _authorization(method: str, url: SplitResult, headers: Mapping[str, str], signer: Any) -> str:
    """Step by step, because `add_auth` would date the request by this machine's clock."""
    request = AWSRequest(method, url.geturl(), headers)
    request.context["timestamp"] = headers["x-amz-date"]
    signature = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
    names = signer.signed_headers(signer.headers_to_sign(request))
    return f"AWS4-HMAC-SHA256 Credential={signer.scope(request)}, SignedHeaders={names}, Signature={signature}"


def _checked_endpoint(endpoint: str) -> str:
    if not endpoint:
        return ""
    try:
        url = urllib3.util.parse_url(endpoint)
    except urllib3.exceptions.LocationParseError:
        url = urllib3.util.Url()
    if url.scheme not in ("http", "https") or not url.host or url.auth or url.query:
        raise UsageError("the endpoint must look like https://HOST or http://HOST:PORT, with no password in it")
    return url.url.rstrip("/")


def _connection_pool(url: SplitResult, ca_bundle: str | None) -> urllib3.PoolManager:
    if ca_bundle and url.scheme == "https" and not os.path.isfile(ca_bundle):
        raise UsageError(f"AWS_CA_BUNDLE names {ca_bundle}, which is not a file")
    proxy = urllib.request.getproxies().get(url.scheme)
    if not proxy or urllib.request.proxy_bypass(url.netloc):
        return urllib3.PoolManager(maxsize=64, ca_certs=ca_bundle)
    login = urllib3.util.parse_url(proxy).auth
    headers = urllib3.make_headers(proxy_basic_auth=login and unquote(login))
    return urllib3.ProxyManager(proxy, proxy_headers=headers, maxsize=64, ca_certs=ca_bundle)


def _connection_problem(error: Exception) -> str:
    if isinstance(error, urllib3.exceptions.NameResolutionError):
        return "its name is unknown"
    if isinstance(error, urllib3.exceptions.NewConnectionError):
        return "nothing accepts the connection"
    if isinstance(error, urllib3.exceptions.TimeoutError):
        return "it does not answer in time"
    return "the connection broke"


def _blocks(body: Sequence[Bytes]) -> Iterator[Bytes]:
    for part in body:
        for start in range(0, len(part), _SEND_BLOCK):
            yield memoryview(part)[start : start + _SEND_BLOCK]
