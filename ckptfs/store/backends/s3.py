"""A store in an S3 bucket."""

import base64
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from urllib.parse import unquote_plus
from xml.etree import ElementTree

from zlib_ng.zlib_ng import crc32

from ckptfs.errors import Refused, Unavailable, UsageError
from ckptfs.store.backends.interface import BUCKET_NAME, ROOT, Bytes, Listed
from ckptfs.store.backends.s3_requests import Response, S3Requests, content_md5, document_of, is_utf8

_CRC, _MD5 = "x-amz-checksum-crc32", "Content-MD5"
_BOTH = (_CRC, _MD5)
_ARCHIVES = {"GLACIER", "DEEP_ARCHIVE"}


class S3Backend:
    """Keeps objects under a prefix of an S3 bucket."""

    def __init__(self, url: str, endpoint: str | None, deadline: float) -> None:
        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        folders = [name for name in prefix.split("/") if name]
        if not BUCKET_NAME.fullmatch(bucket) or {".", ".."} & set(folders) or not is_utf8(prefix):
            raise UsageError("a store in S3 must look like s3://bucket or s3://bucket/prefix")
        self._prefix = "".join(f"{name}/" for name in folders)
        self._requests = S3Requests(bucket, endpoint)
        self._checksums: Sequence[str] = _BOTH
        self.url = "/".join([f"s3://{bucket}", *folders])
        self.endpoint = self._requests.endpoint
        self.deadline = deadline

    def get(self, key: str, span: tuple[int, int] | None = None, deadline: float | None = None) -> bytes | None:
        return self._get(key, span, deadline or self.deadline)

    def put(self, key: str, parts: Sequence[Bytes]) -> None:
        self._put(key, parts, {})

    def create(self, key: str, data: bytes) -> bool:
        return self._put(key, [data], {"If-None-Match": "*"}) != 412

    def delete(self, key: str) -> None:
        self._requests.send("DELETE", self._prefix + key, self.deadline, accept=(404,))

    def list(self, prefix: str, after: str = "", deadline: float | None = None) -> Iterator[Listed]:
        return self._list(prefix, {"start-after": self._prefix + after} if after else {}, False, deadline)

    def list_external(self, prefix: str, deep: bool) -> Iterator[Listed]:
        return self._list(prefix, {} if deep else {"delimiter": "/"}, skip_stores=deep)

    def get_external(self, key: str, etag: str, span: tuple[int, int]) -> bytes | None:
        return self._get(key, span, self.deadline, etag)

    def delete_external(self, key: str, etag: str) -> bool:
        """Not every server heeds If-Match on a DELETE, so the ETag is looked at just before it too."""
        first = next(self._list(key, {"max-keys": "1"}, skip_stores=False), None)
        if not first or (first.key, first.etag) != (key, etag):
            return False
        headers, accept = {"If-Match": f'"{etag}"'}, (404, 412, 501)
        status = self._requests.send("DELETE", self._prefix + key, self.deadline, headers=headers, accept=accept).status
        if status == 501:
            self.delete(key)
        return status != 412

    def now(self) -> float:
        return self._requests.now()

    def check_retention(self) -> None:
        # Rules that the credentials may not read, or that the server does not implement, cannot be seen.
        accept = (400, 403, 404, 405, 501)
        response = self._requests.send("GET", "", self.deadline, query={"lifecycle": ""}, accept=accept)
        if response.status >= 300:
            return
        if (document := document_of(response)).tag == "Error":
            raise Unavailable(f"the lifecycle rules of {self.url} came garbled")
        for rule in document.findall("{*}Rule"):
            if _endangers(rule, self._prefix + ROOT):
                raise Refused(
                    f"the bucket's lifecycle rule {rule.findtext('{*}ID')!r} would expire or archive "
                    f"{self.url}/{ROOT}: narrow the rule's prefix, or use another prefix"
                )

    def may_have_pools(self, empty_key: str) -> bool:
        """Detect a MinIO with several pools, by a GET with both a bad range and a failing condition.

        With one pool MinIO rejects the range first, and with several the condition.
        """
        if not self._requests.is_minio:
            return False
        headers, accept = {"Range": "bytes=1-1", "If-Match": '"none"'}, (404, 412, 416)
        response = self._requests.send("GET", self._prefix + empty_key, self.deadline, headers=headers, accept=accept)
        return response.status == 412

    def _get(self, key: str, span: tuple[int, int] | None, deadline: float, etag: str = "") -> bytes | None:
        headers = {"Range": f"bytes={span[0]}-{sum(span) - 1}"} if span else {}
        headers |= {"If-Match": f'"{etag}"'} if etag else {}
        response = self._requests.send("GET", self._prefix + key, deadline, headers=headers, accept=(404, 412, 416))
        if response.status >= 300:
            return b"" if response.status == 416 else None
        if etag and _bare(response.headers.get("ETag", etag)) != etag:  # a server that ignores the condition
            return None
        return response.data[span[0] : sum(span)] if span and response.status == 200 else response.data

    def _put(self, key: str, parts: Sequence[Bytes], condition: dict[str, str]) -> int:
        """Upload with a checksum: MD5 until the server shows that it checks CRC32, which costs a twentieth."""

        def send(checksums: Sequence[str], *accept: int) -> Response:
            headers = condition | {name: _CHECKSUMS[name](parts) for name in checksums}
            accept += (412,) if condition else ()
            response = self._requests.send(
                "PUT", self._prefix + key, self.deadline, headers=headers, body=parts, accept=accept
            )
            if _CRC in headers and response.headers.get(_CRC) == headers[_CRC]:
                self._checksums = (_CRC,)
            return response

        if self._checksums != _BOTH:
            return send(self._checksums).status
        if (status := send(_BOTH, 400, 501).status) in (400, 501):  # some refuse a CRC, and some a second checksum
            status = send((_MD5,)).status
            self._checksums = (_MD5,)
        return status

    def _list(
        self, prefix: str, options: dict[str, str], skip_stores: bool, deadline: float | None = None
    ) -> Iterator[Listed]:
        query = first = {"list-type": "2", "encoding-type": "url", "prefix": self._prefix + prefix, **options}
        while True:
            listed, token = self._list_page(query, deadline or self.deadline)
            yield from listed
            if not token:  # a page may be empty and yet not the last
                return
            # A store's own objects can be most of the bucket.
            above, ours, _ = f"/{listed[-1].key if skip_stores and listed else ''}".partition(f"/{ROOT}")
            after = self._prefix + f"{above}/{ROOT}\U0010ffff"[1:]
            is_new = ours and query.get("start-after") != after
            query = {**first, "start-after": after} if is_new else {**query, "continuation-token": token}

    def _list_page(self, query: dict[str, str], deadline: float) -> tuple[Sequence[Listed], str]:
        """Return one page of a listing, and the token of the next page if there is one."""
        for _ in range(3):
            page = document_of(self._requests.send("GET", "", deadline, query=query))
            truncated, token = page.findtext("{*}IsTruncated"), page.findtext("{*}NextContinuationToken", "")
            # A server that knows only the first version of the listing gives no token, and would seem to end here.
            goes_on = token not in ("", query.get("continuation-token"))
            if page.tag.endswith("ListBucketResult") and (goes_on or truncated != "true"):
                with suppress(ValueError):
                    return list(_items(page, self._prefix)), token if goes_on and truncated != "false" else ""
        raise Unavailable(f"{self.endpoint or self.url} does not answer as S3 does: check --endpoint-url and its port")


def _crc32(parts: Sequence[Bytes]) -> str:
    crc = 0
    for part in parts:
        crc = crc32(part, crc)
    return base64.b64encode(crc.to_bytes(4, "big")).decode()


_CHECKSUMS = {_CRC: _crc32, _MD5: content_md5}


def _items(page: ElementTree.Element, prefix: str) -> Iterator[Listed]:
    decode = unquote_plus if page.findtext("{*}EncodingType") == "url" else str
    space = page.tag.removesuffix("ListBucketResult")  # spelled out, since a wildcard is ten times as slow
    for item in page.findall(f"{space}CommonPrefixes"):
        yield Listed(decode(item.findtext(f"{space}Prefix", "")).removeprefix(prefix), 0, 0)
    for item in page.findall(f"{space}Contents"):
        date = item.findtext(f"{space}LastModified", "")
        yield Listed(
            decode(item.findtext(f"{space}Key", "")).removeprefix(prefix),
            int(item.findtext(f"{space}Size", "")),
            datetime.fromisoformat(date[:19] + "+00:00").timestamp() + float("0" + date[19:].rstrip("Z").split("+")[0]),
            _bare(item.findtext(f"{space}ETag", "")),
        )


def _bare(etag: str) -> str:
    return etag.removeprefix("W/").strip('"')


def _endangers(rule: ElementTree.Element, ours: str) -> bool:
    """Whether a lifecycle rule deletes untagged objects under `ours`, or moves them where they cannot be read."""
    prefix = rule.findtext(".//{*}Prefix") or ""
    covers = (ours.startswith(prefix) or prefix.startswith(ours)) and rule.find(".//{*}Tag") is None
    expires = rule.findtext("{*}Expiration/{*}Days") or rule.findtext("{*}Expiration/{*}Date")
    archives = any(kind.text in _ARCHIVES for kind in rule.findall("{*}Transition/{*}StorageClass"))
    return rule.findtext("{*}Status") == "Enabled" and covers and bool(expires or archives)
