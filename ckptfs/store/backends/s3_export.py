"""Writing ordinary objects, which any S3 client can read. Each appears whole or not at all."""

import secrets
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from xml.sax.saxutils import escape

from ckptfs.errors import Refused, StoreError, Unavailable, UsageError
from ckptfs.store.backends.interface import ROOT
from ckptfs.store.backends.s3_requests import RETRIED_CODES, Response, S3Requests, content_md5, document_of, is_utf8

PART_SIZE = 8 << 20

_MAX_PARTS = 10_000
_MAX_KEY_BYTES = 1024
_PART_MEMORY = 64 << 20
_ABORT_DEADLINE = 5.0
# Tells one's own object from another writer's, when a request is repeated because its reply was lost.
_TOKEN = "x-amz-meta-ckptfs-export"

Read = Callable[[int, int], bytes]  # exactly the bytes at (offset, length)


def check_key(key: str) -> None:
    names = key.split("/")
    if ROOT.rstrip("/") in names:
        raise UsageError(f"{key!r} would be under {ROOT}, where stores keep their own objects")
    if not is_utf8(key):
        raise UsageError(f"{key!r} is not UTF-8, as a key must be: rename it, or export to a directory")
    if {"", ".", ".."} & set(names) or len(key.encode()) > _MAX_KEY_BYTES:
        raise UsageError(f"{key!r} cannot be a key: it has an empty name, '.' or '..', or over {_MAX_KEY_BYTES} bytes")


class ExportedObjects:
    """The objects of one bucket. Safe to use from several threads."""

    def __init__(self, bucket: str, endpoint: str | None, deadline: float, overwrite: bool) -> None:
        self._requests = S3Requests(bucket, endpoint)
        self._deadline = deadline
        self._condition = {} if overwrite else {"If-None-Match": "*"}
        self._token = {_TOKEN: secrets.token_hex(12)}

    def require_free(self, key: str) -> None:
        if self._condition and self._first_byte(key).status != 404:
            raise self._taken(key)

    def write(self, key: str, size: int, read: Read, advance: Callable[[int], None]) -> None:
        check_key(key)
        if size <= PART_SIZE:
            if self._put(key, read(0, size), {}, {**self._token, **self._condition}).status == 412:
                self._require_ours(key, size, self._taken(key))
            return advance(size)
        created = self._requests.send("POST", key, self._deadline, query={"uploads": ""}, headers=self._token)
        upload = {"uploadId": document_of(created).findtext("{*}UploadId", "")}
        if not upload["uploadId"]:
            raise Unavailable(f"the bucket {self._requests.bucket} starts no multipart upload: check --endpoint-url")
        try:
            self._complete(key, size, upload, self._send_parts(key, size, upload, read, advance))
        except BaseException:
            with suppress(StoreError):  # parts are billed until their upload ends
                self._requests.send("DELETE", key, _ABORT_DEADLINE, query=upload)
            raise

    def _send_parts(
        self, key: str, size: int, upload: Mapping[str, str], read: Read, advance: Callable[[int], None]
    ) -> list[str]:
        """Upload the parts and return their ETags. The source is read in order, on this thread, for its read-ahead."""

        def send(number: int, data: bytes) -> str:
            response = self._put(key, data, {**upload, "partNumber": str(number)}, {})
            advance(len(data))
            return response.headers.get("ETag", "")

        part_size = max(PART_SIZE, -(-size // _MAX_PARTS))
        at_once = max(2, _PART_MEMORY // part_size)
        tags, running = [], deque[Future[str]]()
        with ThreadPoolExecutor(at_once) as pool:
            for number, offset in enumerate(range(0, size, part_size), 1):
                if len(running) == at_once:
                    tags.append(running.popleft().result())
                running.append(pool.submit(send, number, read(offset, min(part_size, size - offset))))
            return tags + [each.result() for each in running]

    def _complete(self, key: str, size: int, upload: Mapping[str, str], tags: list[str]) -> None:
        """Finish a multipart upload.

        S3 sends 200 before it has joined the parts, so only the body tells the outcome.
        """
        parts = (
            f"<Part><PartNumber>{n}</PartNumber><ETag>{escape(tag)}</ETag></Part>" for n, tag in enumerate(tags, 1)
        )
        body = f"<CompleteMultipartUpload>{''.join(parts)}</CompleteMultipartUpload>".encode()
        end, pause = time.monotonic() + self._deadline, 0.05
        while True:
            response = self._requests.send(
                "POST", key, self._deadline, query=upload, headers=self._condition, body=[body], accept=(404, 409, 412)
            )
            document = document_of(response)
            if document.tag.endswith("CompleteMultipartUploadResult"):
                return
            code = document.findtext("{*}Code", "")
            problem = f"the parts of {self._url(key)!r} were not joined: {code or 'the answer is garbled'}"
            if response.status == 412 or code == "PreconditionFailed":
                return self._require_ours(key, size, self._taken(key))
            if code and code not in RETRIED_CODES:  # after a conflict, too, S3 wants a new upload
                return self._require_ours(key, size, Refused(f"{problem}; export it again"))
            if time.monotonic() + pause >= end:
                raise Unavailable(problem)
            time.sleep(pause)
            pause = min(2 * pause, 2.0)

    def _put(self, key: str, data: bytes, query: Mapping[str, str], headers: Mapping[str, str]) -> Response:
        headers, accept = {**headers, "Content-MD5": content_md5([data])}, (412,) if "If-None-Match" in headers else ()
        return self._requests.send("PUT", key, self._deadline, query=query, headers=headers, body=[data], accept=accept)

    def _first_byte(self, key: str) -> Response:
        """GET an object's first byte. HEAD's errors have no body to tell a missing object from a missing bucket."""
        return self._requests.send("GET", key, self._deadline, headers={"Range": "bytes=0-0"}, accept=(404, 416))

    def _require_ours(self, key: str, size: int, otherwise: Exception) -> None:
        found = self._first_byte(key)
        both_empty = size == 0 and found.status == 416
        if not both_empty and found.headers.get(_TOKEN) != self._token[_TOKEN]:
            raise otherwise

    def _taken(self, key: str) -> UsageError:
        return UsageError(f"{self._url(key)!r} exists: add --force to overwrite it")

    def _url(self, key: str) -> str:
        return f"s3://{self._requests.bucket}/{key}"
