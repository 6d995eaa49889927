"""A store of each format, written once and never again. If one fails here, users' stores would too."""

import hashlib
import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import msgspec
import numpy as np
import pytest

import ckptfs
from ckptfs.adapters import registry
from ckptfs.catalog.contents import StoredContents
from ckptfs.store.collector import collect
from ckptfs.store.log import records
from ckptfs.store.log.edits import Edit, Mark
from ckptfs.store.log.entries import File, walk
from ckptfs.store.log.state import Commit
from ckptfs.store.verification import verify
from tests.servers import REPOSITORY
from tests.store.frozen.describing import PREFIX, describe, plain_values, put_external_objects, table_columns
from tests.storing import save

FROZEN = 1  # the newest format that has been released
UNRELEASED = {"host", "user", "parent", "parent_outline", "settings", "repair", "saved_by", "not_finite", "parser"}
UNRELEASED |= {"rewrites", "replaced_ns", "was_finite", "parts", "checked", "holds", "ended_holds"}
FORMATS = {"dcp", "hdf5", "keras", "mxnet", "npy", "npz", "safetensors", "sok", "tensorflow", "torch"}


def frozen(version):
    with tarfile.open(Path(__file__).with_name(f"format-{version}.tar.xz")) as archive:
        objects = {member.name: archive.extractfile(member).read() for member in archive}
    return objects, json.loads(objects.pop("expected.json"))


@pytest.fixture
def thaw(server, bucket):
    def thaw(objects):
        put_external_objects(server.client, bucket)
        for key, data in objects.items():
            server.client.put_object(bucket, f"{PREFIX}/{key}", io.BytesIO(data), len(data))
        return f"s3://{bucket}/{PREFIX}"

    return thaw


@pytest.mark.parametrize("snapshot", [True, False])
@pytest.mark.parametrize("version", range(1, FROZEN + 1))
def test_a_frozen_store_opens_whole_and_takes_further_saves(thaw, connect, server, version, snapshot):
    objects, expected = frozen(version)
    url = thaw({key: data for key, data in objects.items() if snapshot or "snapshots" not in key})
    store = connect(url)
    assert json.loads(json.dumps(describe(store))) == expected
    run = ckptfs.open(url, "api", endpoint_url=server.endpoint)
    np.testing.assert_equal(run.read("values", 1), plain_values())
    for step in (1, 2):
        columns = run.read("users", step).columns
        for (keys, rows), name in zip(table_columns(step), ("rows", "m"), strict=True):
            np.testing.assert_equal(columns[name][1][np.argsort(columns[name][0])], rows[np.argsort(keys)])
    save(store, later=b"later")
    collect(store, 0)
    found, now = verify(store), describe(connect(url))
    assert (found.files, found.metadata) == ([], [])
    assert now["tensors"] == expected["tensors"]
    assert now["runs"].keys() - expected["runs"].keys() == {"b'later'"}


def test_the_newest_frozen_store_uses_every_part_of_the_format(thaw, connect):
    objects, _ = frozen(FROZEN)
    commits = [records.unseal(data, Commit) for key, data in objects.items() if "/log/" in key]
    assert {name for commit in commits for name in msgspec.to_builtins(commit)} == {
        *Commit.__struct_fields__
    } - UNRELEASED
    edits = [edit for commit in commits for edit in commit.edits]
    assert set(map(type, edits)) == set(Edit.__args__)
    assert {edit.kind for edit in edits if isinstance(edit, Mark)} == {"hidden", "changed", "none"}
    store = connect(thaw(objects))
    files = [entry for _, entry in walk(store.runs()) if isinstance(entry, File)]
    pieces = [piece for file in files for piece in store.pieces(file.content).pieces]
    for values in (files, [file.content for file in files], pieces):
        assert all(
            any(getattr(value, name) for value in values) for name in {*values[0].__struct_fields__} - UNRELEASED
        )
    assert any(not piece.digest and not piece.literal for piece in pieces)
    copies = list(store.log.index.locations())
    frames = [bytes(store.chunks.fetch([copy])[0]) for copy in copies]
    assert {frame[3] for frame in frames if frame} >= {1, 2, 4, 8}
    assert any(frame[4:8] != frame[8:12] for frame in frames)  # a second block
    assert any(copy.base for copy in copies)
    layouts, adapters = [StoredContents(store).layout(file.content) for file in files], registry.all_adapters()
    assert {layout.format for layout in layouts} >= FORMATS
    encodings = {part.encoding for layout in layouts for tensor in layout.tensors for part in tensor.parts}
    # TensorFlow's are chosen when its files are joined, and are not stored.
    assert encodings >= {key for it in adapters if it.format in FORMATS - {"tensorflow"} for key in it.decoders}


def test_the_standalone_reader_gets_every_file_and_leaves_none_with_wrong_bytes(tmp_path):
    objects, expected = frozen(1)
    for key, data in objects.items():
        (tmp_path / key).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / key).write_bytes(data)
    stored = {name: entry[:3] for name, entry in expected["runs"].items() if isinstance(entry, list)}
    stored = {name: entry for name, entry in stored.items() if not name.startswith("b'old/")}

    def read(name):
        command = [sys.executable, "-I", REPOSITORY / "scripts/read_store.py", tmp_path, tmp_path / name]
        result = subprocess.run(command, capture_output=True, text=True)
        paths = [path for path in (tmp_path / name).rglob("*") if path.is_file() and not path.is_symlink()]
        return result, {ascii(os.fsencode(path.relative_to(tmp_path / name))): summary(path) for path in paths}

    def summary(path):
        return [
            hashlib.sha256(path.read_bytes()).hexdigest()[:24],
            path.stat().st_mode & 0o777,
            path.stat().st_mtime_ns,
        ]

    result, found = read("whole")
    assert (result.returncode, found) == (0, stored)
    assert os.readlink(tmp_path / "whole/moved/link") == "sparse"
    largest = max((tmp_path / ".ckptfs/packs").iterdir(), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:100])
    result, found = read("damaged")
    assert result.returncode == 1
    assert result.stderr.count("is damaged or missing") == len(stored) - len(found) > 0
    assert found == {name: stored[name] for name in found}
