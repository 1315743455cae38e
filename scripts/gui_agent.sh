#!/usr/bin/env bash
# Trains an agent in live Chromium. With no rows, its tasks are MiniWoB's.
# Usage: scripts/gui_agent.sh [--gpu] [ROWS] [key=value ...]
exec "$BASH" "$(dirname -- "${BASH_SOURCE[0]}")/launch.sh" gui_agent "$@"
