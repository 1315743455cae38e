#!/usr/bin/env bash
# Trains an agent on recorded episodes, with no live environment.
# Usage: scripts/gui_recorded.sh [--gpu] ROWS [key=value ...]
exec "$BASH" "$(dirname -- "${BASH_SOURCE[0]}")/launch.sh" gui_recorded "$@"
