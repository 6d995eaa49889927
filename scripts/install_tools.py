"""Installs what the tests and benchmarks run beside ckptfs: MinIO and rclone from conda-forge, MXNet, matorage."""

import asyncio
import subprocess
import sys
from pathlib import Path

import rattler

ROOT = Path(__file__).resolve().parent.parent


def from_conda_forge(prefix: Path, *names: str) -> None:
    async def install() -> None:
        found = await rattler.solve(["conda-forge"], names, virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(found, prefix, show_progress=False)

    asyncio.run(install())


if not all((ROOT / ".tools/bin" / name).exists() for name in ("minio", "rclone")):
    from_conda_forge(ROOT / ".tools", "minio-server", "rclone")

# MXNet needs an old NumPy, which needs an old Python.
mxnet = ROOT / ".venv-mxnet"
if not (mxnet / "bin/python").exists():
    if sys.version_info < (3, 12):
        subprocess.run([sys.executable, "-m", "venv", mxnet], check=True)
    else:
        from_conda_forge(mxnet, "python 3.11.*", "pip")
subprocess.run([mxnet / "bin/python", "-m", "pip", "install", "-q", "mxnet==1.9.1", "numpy<1.24"], check=True)

# matorage needs a MinIO client too old for ckptfs, so it is kept where only its own process looks.
matorage = ROOT / ".tools/matorage"
if not (matorage / "matorage").exists():
    packages = ["matorage==0.3.0", "minio==5.0.10", "tables", "numexpr", "py-cpuinfo", "pytz"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", matorage, *packages], check=True
    )
