#!/usr/bin/env bash
# Installs ckptfs, mounts the default local store on mnt/, trains a small model, and shows its layers.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install.sh mount,demo
export PATH=$PWD/.venv/bin:$PATH

show() { printf '\n$ %s\n' "$*"; "$@"; }

ckptfs status mnt >/dev/null 2>&1 || show ckptfs mount mnt
show python scripts/train_demo.py mnt/runs/demo
show ls mnt/models/demo mnt/models/demo/latest/
show ls -l mnt/models/demo/latest/layers
show ckptfs latest mnt demo
printf '\nmnt/ is still mounted. Unmount it with: .venv/bin/ckptfs unmount mnt\n'
