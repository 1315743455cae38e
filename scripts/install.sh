#!/usr/bin/env bash
# Installs packages in .venv as `pip install` would, but with uv, which unpacks the tests' 10 GB several times faster.
# Usage: scripts/install.sh ARGUMENTS OF pip install
set -euo pipefail

root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd -P)
python=$root/.venv/bin/python

pip_setting() {
    "$python" -m pip config get "global.$1" 2>/dev/null || true
}

# uv reads none of pip's settings, so it is told where pip looks, and to choose among those places as pip does.
places=(--index-strategy unsafe-best-match)
for place in ${PIP_INDEX_URL:-$(pip_setting index-url)}; do places+=(--index-url "$place"); done
for place in ${PIP_EXTRA_INDEX_URL:-$(pip_setting extra-index-url)}; do places+=(--extra-index-url "$place"); done
for place in ${PIP_FIND_LINKS:-$(pip_setting find-links)}; do places+=(--find-links "$place"); done

[ -x "$root/.venv/bin/uv" ] || "$python" -m pip install --disable-pip-version-check -c "$root/constraints/default.txt" uv
exec "$python" -m uv pip install --python "$python" "${places[@]}" "$@"
