"""The wheel, and what it can do with only the packages that it requires."""

import importlib.metadata
import json
import os
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

from tests.mounting import ckptfs
from tests.servers import REPOSITORY

pytestmark = pytest.mark.xdist_group("install")

# Prints each command's exit code. One process, since each start costs more than the commands.
JOB = """
import json, sys
import numpy as np
import ckptfs
from ckptfs.cli import main

store = sys.argv[1]
run = ckptfs.open(store, "net")
run.save(1, model={"w": np.arange(3.0)})
np.savez("out/step-2.npz", w=np.arange(3.0) + 1)
codes = {}
for command in sys.argv[2:]:
    sys.argv = ["ckptfs", *command.replace("STORE", store).split()]
    try:
        main()
    except SystemExit as exit:
        codes[command] = exit.code or 0
print(json.dumps([ckptfs.__file__, run.tensor("w", step=2).tolist(), codes]))
"""


def required_by(distribution):
    for requirement in map(Requirement, distribution.requires or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            yield (required := importlib.metadata.distribution(requirement.name))
            yield from required_by(required)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The wheel unpacked, beside links to the packages that it requires."""
    site = tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", site], cwd=REPOSITORY, check=True)
    with zipfile.ZipFile(next(site.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    (distribution,) = importlib.metadata.distributions(path=[str(site)])
    tops = {file.parts[0]: each for each in required_by(distribution) for file in each.files}
    for name in tops.keys() - {"..", "__pycache__"}:
        (site / name).symlink_to(tops[name].locate_file(name))
    return SimpleNamespace(site=site, distribution=distribution)


def test_the_wheel_holds_the_package_and_the_units_and_bounds_what_it_requires(installed):
    held = {str(file) for file in installed.distribution.files if not file.parts[0].endswith(".dist-info")}
    sources = [*REPOSITORY.glob("ckptfs/**/*.py"), REPOSITORY / "ckptfs/py.typed"]
    units = [path for path in REPOSITORY.glob("systemd/**/*") if path.is_file()]
    assert held == {
        *(str(path.relative_to(REPOSITORY)) for path in sources),
        *(f"ckptfs/{path.relative_to(REPOSITORY)}" for path in units),
    }
    requirements = map(Requirement, installed.distribution.requires)
    assert not [each.name for each in requirements if not each.marker and ">=" not in str(each.specifier)]


def test_a_missing_libfuse_is_named(tmp_path):
    (tmp_path / "pyfuse3.py").write_text("raise ImportError('libfuse3.so.3: cannot open shared object file')")
    said = ckptfs("mount", tmp_path / "mnt", check=False, env={**os.environ, "PYTHONPATH": str(tmp_path)}).stderr
    assert said.endswith("cannot open shared object file): apt install fuse3\n")


def test_the_base_install_does_all_but_mount_and_plot(installed, server, bucket, tmp_path):
    works = [
        "sync out STORE --model net --once",
        "ls STORE",
        "show STORE net/2",
        "du STORE",
        "diff STORE net/1 net/2",
        "latest STORE net",
        "log STORE",
        "export STORE models/net/2/model.h5 copy.h5",
        "convert copy.h5 copy.pt",
        "verify STORE",
    ]
    lacking = ["plot STORE net -o plot.png", "mount STORE mnt"]
    (tmp_path / "out").mkdir()
    command = [sys.executable, "-S", "-c", JOB, f"s3://{bucket}", *works, *lacking]
    environment = {**os.environ, "PYTHONPATH": str(installed.site), "AWS_ENDPOINT_URL": server.endpoint}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    origin, tensor, codes = json.loads(done.stdout.splitlines()[-1])
    assert origin.startswith(str(installed.site)) and tensor == [1, 2, 3]
    assert [command for command, code in codes.items() if code] == lacking, done.stderr
    assert ["[plot]" in done.stderr.splitlines()[-2], "[mount]" in done.stderr.splitlines()[-1]] == [True, True]
