#!/usr/bin/env bash
# Runs the tests that need no framework on another Python, with the oldest or the newest dependencies.
# Needs uv, and what scripts/test.sh has installed. Run it as root.
# Usage: test_versions.sh PYTHON lowest-direct|highest [PYTEST-ARGUMENT...]
set -euo pipefail
cd "$(dirname "$0")/.."
VIRTUAL_ENV=$(mktemp -d)
export VIRTUAL_ENV
trap 'rm -rf "$VIRTUAL_ENV"' EXIT

uv venv -q --python "$1" "$VIRTUAL_ENV"
uv pip install -q --resolution "$2" -e ".[mount,plot,fsspec]"
uv pip freeze --exclude-editable | tee "$VIRTUAL_ENV/versions.txt"
uv pip install -q -c "$VIRTUAL_ENV/versions.txt" \
    h5py hatchling hypothesis markdown-it-py "minio<8" psutil pytest pytest-timeout pytest-xdist safetensors zstandard

shift 2
# These run torch in processes of their own, where the plugin cannot see why they fail.
selected="not matorage and not test_dcp and not test_tutorial"
"$VIRTUAL_ENV/bin/pytest" -q -p no:cacheprovider -p tests.no_frameworks -k "$selected" "$@"
