#!/usr/bin/env bash
# Trains a model to reason between think tags before it answers.
# Usage: scripts/r1.sh [--gpu] ROWS [key=value ...]
exec "$BASH" "$(dirname -- "${BASH_SOURCE[0]}")/launch.sh" r1 "$@"
