#!/usr/bin/env bash
# Runs the linters, the type checker and the quick tests.
# --all adds the slow tests, then the model tests on the oldest supported transformers.
# Usage: scripts/test.sh [--all] [pytest arguments, with paths relative to the repository]
set -euo pipefail

root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd -P)
python=$root/.venv/bin/python
oldest=$root/.venv/oldest

# A folder on PYTHONPATH shadows one package without a second copy of torch.
install_oldest() {
    if ! cmp -s constraints/oldest.txt "$oldest/installed.txt"; then
        rm -rf "$oldest"
        "$python" -m pip install --disable-pip-version-check --no-deps --target "$oldest" \
            -r constraints/oldest.txt
        cp constraints/oldest.txt "$oldest/installed.txt"
    fi
}

"$BASH" "$root/scripts/setup.sh" dev
cd "$root"

"$python" -m ruff check .
"$python" -m ruff format --check .
"$python" -m mypy
# The script's own first line names the interpreter by a path that goes stale when the checkout moves.
"$python" .venv/bin/lint-imports

# Tiny models gain nothing from a second thread, and much from a second process.
export OMP_NUM_THREADS=1 PYTEST_ADDOPTS="-n 2 --dist worksteal ${PYTEST_ADDOPTS:-}"

if [ "${1:-}" != --all ]; then
    exec "$python" -m pytest -m "not slow" "$@"
fi

shift
"$python" -m pytest "$@"
install_oldest
PYTHONPATH=$oldest${PYTHONPATH:+:$PYTHONPATH} "$python" -m pytest tests/models -m "not slow and not trl"
