"""Answers that Amazon and other stores give and MinIO does not, from a scripted server on loopback."""

import random
import subprocess
import sys
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import quote, urlencode

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from ckptfs.errors import Refused, Unavailable, UsageError
from ckptfs.store.backends.aws_settings import Keys, Settings, read_settings
from ckptfs.store.backends.connecting import connect
from ckptfs.store.backends.interface import Archived
from ckptfs.store.backends.s3_export import PART_SIZE, ExportedObjects
from ckptfs.store.backends.s3_signature import signed
from tests.proxy import Request, serving

OK = (200, "", {})


def error(status, code, inner="", headers=None):
    return status, f"<Error><Code>{code}</Code>{inner}</Error>", headers or {}


def page(*keys, truncated=False, token=""):
    fields = "<LastModified>2020-01-02T03:04:05.678Z</LastModified><ETag>&quot;tag&quot;</ETag><Size>1</Size>"
    items = "".join(f"<Contents><Key>{key}</Key>{fields}</Contents>" for key in keys)
    rest = f"<IsTruncated>{str(truncated).lower()}</IsTruncated><NextContinuationToken>{token}</NextContinuationToken>"
    return 200, f'<ListBucketResult xmlns="s3"><EncodingType>url</EncodingType>{items}{rest}</ListBucketResult>', {}


class _Scripted(BaseHTTPRequestHandler):
    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(Request(self.command, self.path, dict(self.headers)))
        answer = self.server.answers.pop(0)
        status, body, headers = answer() if callable(answer) else answer
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    do_GET = do_PUT = do_POST = do_DELETE = answer


@pytest.fixture
def s3():
    server = HTTPServer(("127.0.0.1", 0), _Scripted)
    server.endpoint, server.requests, server.answers = f"http://127.0.0.1:{server.server_port}", [], []

    def answering(*answers):
        server.answers += answers
        return connect("s3://bucket", server.endpoint, 60)

    server.answering = answering
    with serving(server):
        yield server
    assert not server.answers


@pytest.fixture
def config(monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    return tmp_path / "config"


def test_the_signature_is_botocores():
    rng = random.Random(0)
    for _ in range(200):
        key, prefix = ("".join(rng.choices("aZ0/ +%~*=&?é._-", k=12)) for _ in range(2))
        path, query = f"/{quote(key)}", urlencode([("list-type", 2), ("prefix", prefix)], quote_via=quote)
        keys = Keys("id", "se/cr+et", rng.choice(["", "to/ken="]))
        given = {"Host": "127.0.0.1:9000", "If-Match": '"a  b"', "Content-MD5": "x=="}
        headers = signed("PUT", path, query, given, keys, "eu-west-1", rng.uniform(0, 2e9))
        ours = headers.pop("Authorization")
        request = AWSRequest("PUT", f"http://127.0.0.1:9000{path}?{query}", headers)
        request.context["timestamp"] = headers["x-amz-date"]
        signer = S3SigV4Auth(Credentials(*keys), "s3", "eu-west-1")
        statement = signer.string_to_sign(request, signer.canonical_request(request))
        assert ours.endswith(f"Signature={signer.signature(statement, request)}")


@pytest.mark.parametrize(
    ("endpoint", "region", "style", "bucket", "url"),
    [
        ("", "eu-west-1", "", "a-1", "https://a-1.s3.eu-west-1.amazonaws.com/"),
        ("", "cn-north-1", "auto", "a-1", "https://a-1.s3.cn-north-1.amazonaws.com.cn/"),
        ("", "eusc-de-east-1", "path", "a-1", "https://s3.eusc-de-east-1.amazonaws.eu/a-1/"),
        ("", "us-east-1", "", "a.b", "https://s3.us-east-1.amazonaws.com/a.b/"),
        ("", "us-east-1", "", "Old_Name", "https://s3.us-east-1.amazonaws.com/Old_Name/"),
        ("https://store.test:443/s3", "auto", "", "a-1", "https://store.test/s3/a-1/"),
        ("http://store.test:8080", "auto", "virtual", "a-1", "http://a-1.store.test:8080/"),
    ],
)
def test_where_a_bucket_is(endpoint, region, style, bucket, url):
    assert "{}://{}{}".format(*Settings(endpoint, region, style, "").locate(bucket)) == url


def test_a_profiles_services_section_and_addressing_style_count(config, monkeypatch):
    profile = "[default]\nregion = here\nservices = lab\nendpoint_url = http://127.0.0.1:2\n"
    profile += "s3 =\n addressing_style = virtual\n"
    config.write_text(profile + "[services lab]\ns3 =\n endpoint_url = http://127.0.0.1:3\n")
    assert read_settings(None) == Settings("http://127.0.0.1:1", "us-east-1", "virtual", "")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.delenv("AWS_REGION")
    assert read_settings(None) == Settings("http://127.0.0.1:3", "here", "virtual", "")
    config.write_text(profile)
    with pytest.raises(Refused, match="lab"):
        read_settings(None)


@pytest.mark.parametrize(
    ("store", "variable", "value", "cause"),
    [
        ("s3://fast--use1-az4--x-s3", "AWS_REGION", "us-east-1", "directory bucket"),
        ("s3://bucket/\udcff", "AWS_REGION", "us-east-1", "must look like"),
        ("s3://bucket", "AWS_REGION", "US East (Ohio)", "not a region"),
        ("s3://bucket", "AWS_CA_BUNDLE", __file__, "not a file of certificates"),
        ("s3://bucket", "HTTPS_PROXY", "socks5://127.0.0.1:1", "HTTPS_PROXY"),
    ],
)
def test_what_cannot_work_is_refused_before_any_request(monkeypatch, store, variable, value, cause):
    monkeypatch.setenv(variable, value)
    with pytest.raises(UsageError, match=cause):
        connect(store, "https://127.0.0.1:1")


def test_a_proxy_needs_no_scheme_and_gets_its_password(s3, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", f"me:p%40ss@127.0.0.1:{s3.server_port}")
    assert s3.answering((200, "data", {})).get("key") == b"data"
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    s3.answering(OK).get("key")
    assert [request.path for request in s3.requests] == [f"{s3.endpoint}/bucket/key", "/bucket/key"]
    assert [request.headers.get("proxy-authorization") for request in s3.requests] == ["Basic bWU6cEBzcw==", None]


def test_keys_in_the_environment_need_no_botocore(s3, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "from-a-file\n")
    s3.answers.append(OK)
    job = "import sys; from ckptfs.store.backends.connecting import connect\n"
    job += "connect('s3://bucket', sys.argv[1]).get('a'); print(*sys.modules)"
    assert b"botocore" not in subprocess.check_output([sys.executable, "-c", job, s3.endpoint])
    assert "Credential=from-a-file/" in s3.requests[0].headers["Authorization"]


def test_expired_keys_are_read_again_and_refused_if_they_are_the_same(s3, config, monkeypatch):
    def log_in(name):
        config.write_text(f"[default]\naws_access_key_id = {name}\naws_secret_access_key = x\naws_session_token = t\n")

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    log_in("old")
    backend = s3.answering(OK, error(400, "ExpiredToken"), OK, error(400, "ExpiredToken"))
    backend.get("key")
    log_in("new")
    backend.get("key")
    assert "Credential=new/" in s3.requests[-1].headers["Authorization"]
    with pytest.raises(Refused, match="ExpiredToken"):
        backend.put("key", [b"data"])


@pytest.mark.parametrize(
    "answer",
    [
        error(301, "PermanentRedirect", headers={"x-amz-bucket-region": "eu-west-1"}),
        error(400, "AuthorizationHeaderMalformed", "<Region>eu-west-1</Region>"),
    ],
)
def test_the_buckets_region_is_learnt(s3, answer):
    assert s3.answering(answer, OK).create("key", b"data")
    assert "/eu-west-1/s3/" in s3.requests[-1].headers["Authorization"]


@pytest.mark.parametrize(
    "answer",
    [
        error(200, "InternalError"),
        error(400, "KMS.ThrottlingException"),
        error(409, "ConditionalRequestConflict"),
        (429, "", {}),
        (522, "<html>", {}),
        (404, "<html>", {}),
    ],
)
def test_a_passing_failure_is_not_the_answer(s3, answer):
    assert not s3.answering(answer, error(412, "PreconditionFailed")).create("key", b"data")


@pytest.mark.parametrize(
    ("answer", "kind", "cause"),
    [
        (error(403, "AccessDenied", "<Message>no\nkms:Decrypt</Message>"), Refused, r"no\\nkms:Decrypt"),
        (error(403, "InvalidObjectState"), Archived, "'key' .* is archived"),
        (error(301, "PermanentRedirect"), Refused, "endpoint of its region"),
        (error(404, "NoSuchBucket"), Refused, "does not exist"),
    ],
)
def test_a_refusal_comes_at_once_with_its_cause(s3, answer, kind, cause):
    with pytest.raises(kind, match=cause):
        s3.answering(answer).get("key")


def checksums(request):
    return [name for name in ("x-amz-checksum-crc32", "Content-MD5") if name in request.headers]


@pytest.mark.parametrize("answer", [error(400, "InvalidRequest"), error(501, "NotImplemented")])
def test_a_store_that_refuses_the_crc_gets_md5_alone(s3, answer):
    backend = s3.answering(answer, OK, OK)
    assert backend.create("a", b"data") and backend.create("b", b"data")
    assert [checksums(request) for request in s3.requests[1:]] == [["Content-MD5"]] * 2


def test_md5_is_left_out_only_when_the_store_has_echoed_the_crc(s3):
    backend = s3.answering(OK, (200, "", {"x-amz-checksum-crc32": "y/Q5Jg=="}), OK)
    for _ in range(3):
        backend.put("key", [b"1234", b"56789"])
    assert [len(checksums(request)) for request in s3.requests] == [2, 2, 1]


def test_a_store_without_conditions_is_refused_a_commit_and_not_a_delete(s3):
    missing = error(501, "NotImplemented")
    with pytest.raises(Refused, match="conditional writes"):
        s3.answering(missing, missing).create("key", b"data")
    assert s3.answering(page("key"), missing, (204, "", {})).delete_external("key", "tag")


def test_a_listing_goes_past_empty_pages_and_ends_where_it_says(s3):
    pages = page("a+b%2B", truncated=True, token="1+/"), page(truncated=True, token="2"), page("c", token="3")
    assert [item.key for item in s3.answering(*pages).list("")] == ["a b+", "c"]
    assert "continuation-token=1%2B%2F&" in s3.requests[1].path


@pytest.mark.parametrize("token", ["", "same"])
def test_a_listing_that_cannot_go_on_does_not_pass_for_whole(s3, token):
    backend = s3.answering(page("a", truncated=True, token="same"), *[page("b", truncated=True, token=token)] * 3)
    with pytest.raises(Unavailable):
        list(backend.list(""))


def test_a_slow_download_does_not_set_the_clock_back(s3, monkeypatch):
    monotonic = time.monotonic

    def an_hour_on_its_way():
        monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 3600)
        return 200, "", {"Date": formatdate(usegmt=True)}

    backend = s3.answering(an_hour_on_its_way)
    backend.get("key")
    assert backend.now() == pytest.approx(time.time() + 3600, abs=600)


def test_an_export_whose_parts_meet_a_conflict_is_ended(s3):
    started = (200, "<Result><UploadId>1</UploadId></Result>", {})
    s3.answers += [started, OK, OK, error(409, "ConditionalRequestConflict"), error(404, "NoSuchKey"), (204, "", {})]
    objects = ExportedObjects("bucket", s3.endpoint, 60, overwrite=False)
    with pytest.raises(Refused, match="export it again"):
        objects.write("key", PART_SIZE + 1, lambda offset, length: bytes(length), lambda count: None)
    assert s3.requests[-1].method == "DELETE"
