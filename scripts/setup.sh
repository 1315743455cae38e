#!/usr/bin/env bash
# Makes .venv and installs mmrl in it; does nothing when that is already done.
# gui adds what browser tasks need, Chromium included. dev adds that, and the tools for testing.
# Usage: [PYTHON=/path/to/python] scripts/setup.sh [gui|dev]
set -euo pipefail

# Standard output belongs to the command that a calling script runs next.
exec 1>&2

root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd -P)
venv=$root/.venv
stamp=$venv/mmrl-installed

fail() {
    echo "setup: $*"
    exit 1
}

is_recent() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' >/dev/null 2>&1
}

can_import() {
    "$1" -c "import $2" >/dev/null 2>&1
}

# Prints the interpreter to build .venv from.
find_python() {
    local candidate without_venv=
    if [ -n "${PYTHON:-}" ]; then
        is_recent "$PYTHON" || fail "PYTHON=$PYTHON is not Python 3.11 or later. Correct it or unset it." >&2
        set -- "$PYTHON"
    else
        set -- python3 python3.11 python3.12 python3.13 python3.14 python3.15 python
    fi
    for candidate in "$@"; do
        is_recent "$candidate" || continue
        # Debian's Python has venv but ships ensurepip, which venv needs, in another package.
        if can_import "$candidate" "venv, ensurepip"; then
            echo "$candidate"
            return
        fi
        without_venv=${without_venv:-$candidate}
    done
    if [ -n "$without_venv" ]; then
        fail "$without_venv cannot make virtual environments. Install its venv module" \
            "(Debian and Ubuntu: apt install python3-venv), or set PYTHON to another interpreter." >&2
    fi
    fail "found no Python 3.11 or later (tried $*). Install one, or set PYTHON to its path." >&2
}

venv_works() {
    [ -f "$venv/pyvenv.cfg" ] && is_recent "$venv/bin/python" || return 1
    # Some environment managers leave pip out, which is no reason to discard their work.
    can_import "$venv/bin/python" pip || "$venv/bin/python" -m ensurepip >/dev/null 2>&1
}

pip_install() {
    "$venv/bin/python" -m pip install --disable-pip-version-check "$@"
}

# The system's own Chromium where there is one or apt can add it, and otherwise Playwright's.
install_browser() {
    "$venv/bin/python" -m mmrl.envs.chromium >/dev/null 2>&1 && return
    echo "setup: installing Chromium"
    # Ubuntu's package is only a pointer to a snap.
    if [ "$(id -u)" = 0 ] && grep -qs '^ID=debian' /etc/os-release; then
        { apt-get update && apt-get install -y chromium fonts-liberation; } || true
    fi
    "$venv/bin/python" -m mmrl.envs.chromium >/dev/null 2>&1 || "$venv/bin/python" -m playwright install chromium || true
    "$venv/bin/python" -m mmrl.envs.chromium || fail "Chromium does not start (see above). Install it, or run:" \
        "sudo $venv/bin/python -m playwright install-deps chromium"
}

case "$*" in
    "") extra=base target=. ;;
    gui | dev) extra=$1 target=".[$1]" ;;
    *)
        echo "usage: scripts/setup.sh [gui|dev]"
        exit 2
        ;;
esac

if ! venv_works; then
    python=$(find_python)
    echo "setup: making $venv with $python"
    "$python" -m venv --clear "$venv" || fail "$python could not make $venv (see above)."
fi

cd "$root"

# An editable install records where the checkout is, so moving it counts as a change.
fingerprint=$({ echo "$root" && cat pyproject.toml constraints/default.txt; } | cksum)
case "$(cat "$stamp" 2>/dev/null)" in
    "$fingerprint dev" | "$fingerprint $extra" | "$fingerprint ${extra/base/gui}") exit 0 ;;
esac

rm -f "$stamp"
echo "setup: installing mmrl; the first time takes a few minutes"
if ! pip_install -c constraints/default.txt -e "$target"; then
    if [ "${CI:-}" = true ]; then
        fail "could not install the versions in constraints/default.txt, and CI=true allows no others."
    fi
    echo "setup: could not install the versions in constraints/default.txt, which were tested with" \
        "Python 3.11 on Linux. Falling back to the ranges in pyproject.toml."
    pip_install -e "$target" || fail "pip could not install mmrl (see above)."
fi
[ "$extra" = base ] || install_browser
echo "$fingerprint $extra" >"$stamp"
