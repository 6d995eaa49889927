"""Buckets that the real matorage wrote to the test server. A test module imports the fixture that it needs."""

import functools
import os
import pickle
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.servers import PASSWORD, REPOSITORY, USER

# The label that the writer gives each bucket, and the bucket's name in models/.
MODELS = {
    "model": "net@version:1.0.1",
    "epochs": "net@version:1.0.2",
    "optimizer": "adam",
    **{library: library for library in ("zlib", "bzip2", "blosc", "lzo")},
    "nas-1": "net@v:1",
    "nas-2": "net@v:2",
    "tensorflow": "dense",
    "tensorflow-optimizer": "dense-adam",
}


@dataclass(frozen=True)
class Written:
    bucket: str
    model: str
    group: str
    steps: dict  # by their names in models/: the live tensors, by name
    nas: Path  # the directory that holds the buckets labelled "nas-N"


@functools.cache  # each module that imports a fixture gets one of its own
def _write(server, base, framework):
    directory = base / f"matorage-{framework}"
    directory.mkdir()
    # Making a matorage config can remove a bucket, so it is given this server and no other.
    arguments = [f"127.0.0.1:{server.port}", USER, PASSWORD, directory, framework]
    only = "USE_TORCH" if framework == "torch" else "USE_TF"
    settings = {**os.environ, "PYTHONPATH": str(REPOSITORY / ".tools/matorage"), only: "1"}
    command = [sys.executable, REPOSITORY / "tests/matorage_writer.py", *arguments]
    done = subprocess.run(command, env=settings, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr
    return {
        label: Written(
            bucket, MODELS[label], "optimizer" if "optimizer" in label else "model", steps, directory / "nas"
        )
        for label, (bucket, steps) in pickle.loads((directory / "written").read_bytes()).items()
    }


@pytest.fixture
def matorage_buckets(server, tmp_path_factory):
    """What torch saved, by label. Tests share these buckets, and must not change them."""
    return _write(server, tmp_path_factory.getbasetemp(), "torch")


@pytest.fixture
def matorage_tensorflow_buckets(server, tmp_path_factory):
    return _write(server, tmp_path_factory.getbasetemp(), "tensorflow")
