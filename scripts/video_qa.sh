#!/usr/bin/env bash
# Trains on questions about videos. With no rows, they are generated clips of digits.
# Usage: scripts/video_qa.sh [--gpu] [ROWS] [key=value ...]
exec "$BASH" "$(dirname -- "${BASH_SOURCE[0]}")/launch.sh" video_qa "$@"
