"""What is particular to S3: unsafe buckets, credentials, certificates and clocks."""

import json
import os
import ssl
import subprocess
import time
from datetime import datetime, timedelta, timezone
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from minio.commonconfig import Filter, Tag
from minio.credentials import AssumeRoleProvider
from minio.lifecycleconfig import Expiration, LifecycleConfig, Rule
from minio.objectlockconfig import ObjectLockConfig

from ckptfs.errors import Refused
from ckptfs.store.backends import s3_requests
from ckptfs.store.collector import collect
from tests.proxy import Proxy, serving
from tests.servers import PASSWORD, REPOSITORY, USER
from tests.storing import read_all, save


def test_a_store_that_ignores_conditional_writes_is_not_written_to(connect, proxy, server, bucket):
    proxy.fault = lambda request: "ignore conditions"
    with pytest.raises(Refused, match="If-None-Match"):
        save(connect(endpoint=proxy.endpoint), a=b"data")
    assert server.stored_bytes(bucket) == 0


@pytest.mark.parametrize(
    ("status", "covered", "refused"),
    [
        ("Enabled", Filter(prefix=""), True),
        ("Enabled", Filter(prefix="team"), True),
        ("Enabled", Filter(prefix="team a/prefix/.ckptfs/log/"), True),
        ("Enabled", Filter(prefix="team a/prefix/tmp/"), False),
        ("Enabled", Filter(tag=Tag("temporary", "yes")), False),
        ("Disabled", Filter(prefix=""), False),
    ],
)
def test_nothing_is_written_under_an_expiry_rule(connect, server, bucket, status, covered, refused):
    rule = Rule(status, rule_filter=covered, rule_id="tidy", expiration=Expiration(days=30))
    server.client.set_bucket_lifecycle(bucket, LifecycleConfig([rule]))
    if refused:
        with pytest.raises(Refused, match="tidy"):
            save(connect(), a=b"data")
    else:
        save(connect(), a=b"data")
    assert read_all(connect()) == ({} if refused else {"a": b"data"})


def temporary_keys(server, **options):
    login = {"access_key": USER, "secret_key": PASSWORD, "region": "us-east-1"}
    return AssumeRoleProvider(sts_endpoint=server.endpoint, **login, **options).retrieve()


@pytest.fixture
def no_keys(monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


def test_a_profile_gives_the_keys_and_the_endpoint(connect, server, no_keys, monkeypatch, tmp_path):
    lines = [f"aws_access_key_id = {USER}", f"aws_secret_access_key = {PASSWORD}", f"endpoint_url = {server.endpoint}"]
    (tmp_path / "config").write_text("\n".join(["[profile lab]", *lines]))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert connect(endpoint=None).backend.endpoint == server.endpoint


def test_credentials_that_expire_are_renewed(connect, server, proxy, no_keys, monkeypatch):
    issued = []

    class Issuer(BaseHTTPRequestHandler):
        def do_GET(self):
            keys = temporary_keys(server)
            issued.append(keys)
            expiry = datetime.now(timezone.utc) + timedelta(seconds=60 if len(issued) < 3 else 3000)
            fields = {"AccessKeyId": keys.access_key, "SecretAccessKey": keys.secret_key, "Token": keys.session_token}
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(json.dumps({**fields, "Expiration": expiry.isoformat()}).encode())

    with serving(HTTPServer(("127.0.0.1", 0), Issuer)) as issuer:
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"http://127.0.0.1:{issuer.server_port}/")
        save(connect(endpoint=proxy.endpoint), a=b"data")
    assert len(issued) == 3
    assert issued[-1].access_key in proxy.requests[-1].headers["Authorization"]
    assert not any(keys.session_token in request.path for keys in issued for request in proxy.requests)


def test_a_private_certificate_is_trusted_through_the_ca_bundle_only(connect, server, monkeypatch, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context, secure = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), Proxy(server.port)
    context.load_cert_chain(certificate, key)
    secure.socket = context.wrap_socket(secure.socket, server_side=True)
    endpoint, data = secure.endpoint.replace("http", "https"), os.urandom(3 << 20)
    with serving(secure):
        with pytest.raises(Refused, match="AWS_CA_BUNDLE"):
            connect(endpoint=endpoint)
        monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate))
        save(connect(endpoint=endpoint), a=data)
        assert read_all(connect(endpoint=endpoint)) == {"a": data}


@pytest.mark.parametrize("error", [-86400, 86400])
def test_a_wrong_local_clock_neither_stops_a_save_nor_dates_it(connect, monkeypatch, error):
    now = time.time()
    with monkeypatch.context() as wrong:
        wrong.setattr(time, "time", lambda: now + error)
        store = connect()
        save(store, a=b"data")
    assert store.log.state.root.children["a"].saved == pytest.approx(now, abs=600)


def test_a_long_outage_is_told_of_once_and_a_short_one_not_at_all(connect, proxy, caplog, monkeypatch):
    store = connect(endpoint=proxy.endpoint)
    for silence, warnings in ((600, 0), (0.1, 1)):
        monkeypatch.setattr(s3_requests, "_SILENT_SECONDS", silence)
        failures = iter(["503"] * 7)
        proxy.fault = lambda request, failures=failures: next(failures, None)
        store.log.refresh()
        told = [each for each in caplog.messages if proxy.endpoint in each]  # earlier tests' threads may still retry
        assert len(told) == warnings
    assert "it answers 503 SlowDown; trying for" in told[0]


def test_the_documented_policy_is_enough_for_everything(connect, server, bucket, monkeypatch):
    policy = (REPOSITORY / "docs/setup.md").read_text().split("```json")[1].split("```")[0]
    policy = policy.replace("BUCKET", bucket).replace("PREFIX", "team")
    keys = temporary_keys(server, policy=policy)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", keys.access_key)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", keys.secret_key)
    monkeypatch.setenv("AWS_SESSION_TOKEN", keys.session_token)
    store = connect(f"s3://{bucket}/team")
    save(store, a=b"old")
    save(store, a=b"new")
    assert collect(store, 0).freed_bytes
    assert read_all(connect(f"s3://{bucket}/team")) == {"a": b"new"}
    with pytest.raises(Refused, match="policy"):
        save(connect(f"s3://{bucket}/other"), a=b"data")


def test_a_bucket_with_versions_and_object_lock_works(connect, server, bucket):
    server.client.make_bucket(locked := f"{bucket}.locked", object_lock=True)
    server.client.set_object_lock_config(locked, ObjectLockConfig("GOVERNANCE", 1, "Days"))
    store = connect(f"s3://{locked}")
    save(store, a=b"old")
    save(store, a=b"new")
    assert collect(store, 0).freed_bytes
    assert read_all(connect(f"s3://{locked}")) == {"a": b"new"}
