import pytest

from tests.docs.shell import Shell


@pytest.fixture
def store(server, bucket, tmp_path, monkeypatch):
    """What stands for s3://bucket/prefix, for a reader who is in an empty directory and has set the endpoint."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return f"s3://{bucket}/prefix"


@pytest.fixture
def shell(store, bucket, tmp_path):
    replacements = {"s3://bucket/prefix": store, "STORE gpt2": f"{store} gpt2", "s3://releases": f"s3://{bucket}"}
    shell = Shell(tmp_path, replacements)
    yield shell
    shell.unmount_all()
