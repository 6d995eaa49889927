"""Signature Version 4. botocore's public signer dates a request by this machine's clock, which may be wrong."""

import hashlib
import hmac
import time
from collections.abc import Mapping

from ckptfs.store.backends.aws_settings import Keys

_ALGORITHM = "AWS4-HMAC-SHA256"
_PAYLOAD = "UNSIGNED-PAYLOAD"  # each body has a cheaper checksum, in a header that is signed


def signed(
    method: str, path: str, query: str, headers: Mapping[str, str], keys: Keys, region: str, now: float
) -> dict[str, str]:
    """`headers` with a signature. `path` and `query` are escaped already, and `query` is sorted."""
    date = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(now))
    headers = {**headers, "x-amz-date": date, "x-amz-content-sha256": _PAYLOAD}
    if keys.token:
        headers["x-amz-security-token"] = keys.token
    pairs = sorted((name.lower(), " ".join(value.split())) for name, value in headers.items())
    names = ";".join(name for name, _ in pairs)
    request = "\n".join([method, path, query, *map(":".join, pairs), "", names, _PAYLOAD])
    scope = f"{date[:8]}/{region}/s3/aws4_request"
    statement = "\n".join([_ALGORITHM, date, scope, hashlib.sha256(request.encode()).hexdigest()])
    key = f"AWS4{keys.secret_key}".encode()
    for part in (*scope.split("/"), statement):
        key = hmac.digest(key, part.encode(), "sha256")
    authorization = f"{_ALGORITHM} Credential={keys.access_key}/{scope}, SignedHeaders={names}, Signature={key.hex()}"
    return {**headers, "Authorization": authorization}
