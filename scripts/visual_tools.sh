#!/usr/bin/env bash
# Trains a policy that zooms in before it answers. With no rows, they are generated pages of digits.
# Usage: scripts/visual_tools.sh [--gpu] [ROWS] [key=value ...]
exec "$BASH" "$(dirname -- "${BASH_SOURCE[0]}")/launch.sh" visual_tools "$@"
