#!/usr/bin/env bash
# Installs all that the tests need, a MinIO server included, and runs the checks and the tests.
# Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install.sh mount,test libgomp1 libquadmath0 openssl rsync systemd
.venv/bin/python scripts/install_tools.py

.venv/bin/ruff check .
.venv/bin/ruff format --check .
.venv/bin/mypy
.venv/bin/lint-imports --no-logo

# Some tests mount a small disk or act as another user, which takes root.
root=()
[ "$(id -u)" = 0 ] || root=(sudo PYTHONDONTWRITEBYTECODE=1)
exec "${root[@]}" .venv/bin/pytest -q -p no:cacheprovider --numprocesses auto --maxprocesses 4 --dist loadgroup "$@"
