#!/usr/bin/env bash
# Trains a model to click on what a prompt names, from screenshots and boxes.
# Usage: scripts/gui_grounding.sh [--gpu] ROWS [key=value ...]
exec "$BASH" "$(dirname -- "${BASH_SOURCE[0]}")/launch.sh" gui_grounding "$@"
