import io
import os
import random
from types import SimpleNamespace

import numpy as np
import pytest

from ckptfs.errors import Damaged, Refused, UsageError
from ckptfs.store.backends.s3_export import PART_SIZE, ExportedObjects
from ckptfs.store.backends.s3_requests import S3Requests
from tests.catalog.memory_runs import torch_saved
from tests.cli.commands import User

LARGE = random.Random(0).randbytes(PART_SIZE + 12345)


@pytest.fixture
def user(connect, capsys):
    return User(connect(), capsys)


@pytest.fixture
def target(server):
    return server.new_bucket()


def objects(server, bucket):
    keys = [each.object_name for each in server.client.list_objects(bucket, recursive=True)]
    return {key: server.client.get_object(bucket, key).data for key in keys}


def test_a_directory_is_copied_with_its_modes_times_and_links(user, tmp_path):
    user.save({"m/a/large": LARGE, "m/empty": b"", "other": b"x"}, mode=0o640, mtime_ns=10**18)
    user.link("m/last", "a/large")
    dest = tmp_path / "new" / "copy"
    assert user.json("export", "runs/m", dest) == {"files": 2, "size": len(LARGE), "left_out": []}
    assert os.listdir(dest.parent) == ["copy"] and sorted(os.listdir(dest)) == ["a", "empty", "last"]
    status = (dest / "last").stat()
    assert (dest / "last").is_symlink() and (status.st_mode & 0o777, status.st_mtime_ns) == (0o640, 10**18)
    assert (dest / "last").read_bytes() == LARGE
    assert "add --force" in user.run("export", "runs/m", dest, code=2)
    (dest / "empty").write_bytes(b"changed")
    dest.chmod(0o700)
    user.run("export", "runs/m", dest, "--force")
    assert (dest / "empty").read_bytes() == b"" and dest.stat().st_mode & 0o777 == 0o700


def test_a_file_goes_to_a_name_or_into_a_directory(user, tmp_path, monkeypatch):
    user.save({"m/a": b"data"})
    monkeypatch.chdir(tmp_path)
    for dest, written in (("b", "b"), (".", "a"), ("new/", "new/a")):
        user.run("export", "runs/m/a", dest)
        assert (tmp_path / written).read_bytes() == b"data"
    assert "add --force" in user.run("export", "runs/m/a", "b", code=2)
    assert "is no directory" in user.run("export", "runs/m", "b", "--force", code=2)
    assert "there is 'm'" in user.run("export", "runs/n/a", "c", code=3)
    assert "or a local path" in user.run("export", "runs/m", "gs://bucket", code=2)


def test_a_step_is_copied_as_it_was_saved_and_a_derived_file_by_name(user, server, target, tmp_path):
    import torch
    from safetensors.torch import load_file

    weight = torch.randn(20, 30)
    user.save({"m/step-5.pt": (saved := torch_saved({"fc.weight": weight}))})
    user.run("export", "models/m/latest/model.safetensors", tmp_path)
    assert load_file(tmp_path / "model.safetensors")["fc.weight"].equal(weight)
    user.run("export", "models/m", tmp_path / "m")
    assert os.readlink(tmp_path / "m" / "latest") == "5"
    assert (tmp_path / "m/5/step-5.pt").read_bytes() == saved
    user.run("export", "models/m/latest", tmp_path / "latest")
    assert os.listdir(tmp_path / "latest") == ["step-5.pt"]
    assert user.json("export", "models/m", f"s3://{target}")["left_out"] == ["models/m/latest"]
    assert objects(server, target) == {"5/step-5.pt": saved}
    user.run("export", "m/5/layers", f"s3://{target}/5/layers")
    found = objects(server, target)
    assert np.array_equal(np.load(io.BytesIO(found["5/layers/fc.weight.npy"])), weight.numpy())


def test_beside_a_local_store_the_endpoint_is_the_destinations(connect, capsys, tmp_path, server, target):
    user = User(connect(str(tmp_path / "store")), capsys)
    user.save({"a": b"data"})
    user.run("export", "runs/a", f"s3://{target}", "--endpoint-url", server.endpoint)
    assert objects(server, target) == {"a": b"data"}


def test_a_failed_copy_of_a_directory_leaves_nothing(connect, capsys, tmp_path):
    user = User(connect(str(tmp_path / "store")), capsys)
    user.save({"m/a": b"a"})
    packs = set((tmp_path / "store/.ckptfs/packs").iterdir())
    user.save({"m/large": LARGE})
    for pack in set((tmp_path / "store/.ckptfs/packs").iterdir()) - packs:
        pack.unlink()
    user.run("export", "runs/m", tmp_path / "out" / "m", code=5)
    assert os.listdir(tmp_path / "out") == []


def test_a_copy_stays_in_its_destination_and_out_of_the_store(connect, capsys, tmp_path):
    user = User(connect(str(tmp_path / "store")), capsys)
    user.save({"odd/../../escaped": b"x", "inner/.ckptfs/format.json": b"x"})
    assert "cannot be the path" in user.run("export", "runs/odd", tmp_path / "a" / "b", code=2)
    assert "its own objects" in user.run("export", "runs/inner", tmp_path / "store", "--force", code=2)
    assert not (tmp_path / "a").exists() and not (tmp_path / "escaped").exists()


def test_exported_objects_are_what_any_client_reads(user, server, target):
    files = {"large": LARGE, "empty": b"", "sub dir/ü+%41?#&=.txt": b"text"}
    user.save({f"m/{name}": data for name, data in files.items()})
    user.link("m/sub dir/link", "ü+%41?#&=.txt")
    user.link("m/loop", ".")
    assert user.json("export", "runs/m", f"s3://{target}/out/")["left_out"] == ["runs/m/loop"]
    assert objects(server, target) == {f"out/{key}": data for key, data in {**files, "sub dir/link": b"text"}.items()}
    assert server.client.stat_object(target, "out/large").etag.endswith("-2")
    user.save({"m/large": b"new"})
    for name in ("large", "empty"):
        assert "add --force" in user.run("export", f"runs/m/{name}", f"s3://{target}/out/", code=2)
    user.run("export", "runs/m/large", f"s3://{target}/out/large", "--force")
    assert objects(server, target)["out/large"] == b"new"


def test_keys_that_cannot_or_may_not_be_are_refused_before_any_write(user, server, target):
    user.save({"a/fine": b"x", "a/.ckptfs/log/1": b"x", "b/fine": b"x", "b/\udcff": b"x"})
    assert ".ckptfs/" in user.run("export", "runs/a", f"s3://{target}", "--force", code=2)
    assert ".ckptfs/" in user.run("export", "runs/a/fine", f"s3://{target}/x/.ckptfs/", code=2)
    assert "not UTF-8" in user.run("export", "runs/b", f"s3://{target}", code=2)
    assert "does not exist" in user.run("export", "runs/a/fine", f"s3://{target}-not", code=4)
    assert objects(server, target) == {}


def write(server, bucket, data, overwrite=False, read=None):
    read = read or (lambda offset, length: data[offset : offset + length])
    ExportedObjects(bucket, server.endpoint, 10, overwrite).write("key", len(data), read, lambda count: None)


def unfinished_uploads(server, bucket):
    return S3Requests(bucket, server.endpoint).send("GET", "", 10, query={"uploads": ""}).data.count(b"<Upload>")


@pytest.mark.parametrize("code", ["InternalError", "InvalidPart"])
def test_an_error_inside_a_200_is_not_taken_for_success(server, target, monkeypatch, code):
    send, answers = S3Requests.send, [f"  <Error><Code>{code}</Code></Error>".encode()]

    def failing(self, method, *arguments, **options):
        if method == "POST" and "uploadId" in options["query"] and answers:
            return SimpleNamespace(status=200, data=answers.pop())
        return send(self, method, *arguments, **options)

    monkeypatch.setattr(S3Requests, "send", failing)
    if code == "InternalError":
        write(server, target, LARGE)
    else:
        with pytest.raises(Refused, match=code):
            write(server, target, LARGE)
    assert objects(server, target) == ({"key": LARGE} if code == "InternalError" else {})
    assert not answers and unfinished_uploads(server, target) == 0


@pytest.mark.parametrize("data", [b"", b"small", LARGE], ids=len)
def test_a_repeated_request_succeeds_and_another_writers_object_stays(server, target, monkeypatch, data):
    send = S3Requests.send

    def twice(self, method, *arguments, **options):
        if "If-None-Match" in options.get("headers", {}):
            send(self, method, *arguments, **options)
        return send(self, method, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(S3Requests, "send", twice)
        write(server, target, data)
    with pytest.raises(UsageError, match="exists"):
        write(server, target, data + b"!")
    assert objects(server, target) == {"key": data}


def test_an_upload_whose_source_fails_is_aborted(server, target):
    def read(offset, length):
        if offset:
            assert unfinished_uploads(server, target) == 1
            raise Damaged("gone")
        return bytes(length)

    with pytest.raises(Damaged):
        write(server, target, LARGE, read=read)
    assert unfinished_uploads(server, target) == 0 and objects(server, target) == {}
