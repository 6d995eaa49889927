#!/usr/bin/env bash
# Installs ckptfs into .venv on Debian or Ubuntu, with the system packages that it needs.
# Usage: install.sh EXTRAS [DEBIAN-PACKAGE...]
set -euo pipefail
cd "$(dirname "$0")/.."
extras=$1
shift

as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }

packages=(ca-certificates fuse3 gcc libc6-dev libfuse3-dev pkg-config python3-dev python3-venv "$@")
if [ "$(dpkg-query -W -f '${db:Status-Status}\n' "${packages[@]}" 2>&1 | sort -u)" != installed ]; then
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}" >/dev/null
fi
[ -x .venv/bin/pip ] || python3 -m venv .venv
echo "Installing ckptfs[$extras] into .venv ..."
.venv/bin/pip install -q -e ".[$extras]"
