#!/usr/bin/env bash
# Makes .venv with tiletune in it. Any argument names the extras to install, as in: scripts/setup.sh dev
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}

if [ ! -x .venv/bin/python ]; then
    # A torch that is already installed is used as it is.
    if "$python" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("torch"))'; then
        "$python" -m venv --system-site-packages .venv
    else
        "$python" -m venv .venv
    fi
fi
pip() { .venv/bin/python -m pip --disable-pip-version-check "$@"; }

# With no GPU, prefer a CPU build of torch if pip can see one: the CUDA build is several gigabytes.
if [ ! -e /dev/nvidiactl ] && [ ! -e /dev/kfd ] && [ ! -e /dev/dxg ] && ! pip show torch >/dev/null 2>&1; then
    cpu_build=$(pip index versions torch 2>/dev/null | grep -oE '[0-9.]+\+cpu' | head -n 1 || true)
    [ -z "$cpu_build" ] || pip install --quiet "torch==$cpu_build"
fi
pip install --quiet --editable ".${1:+[$1]}"
