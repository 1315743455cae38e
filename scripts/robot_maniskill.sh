#!/usr/bin/env bash
# Trains a robot's policy in ManiSkill, by default on PushCube. With no demonstrations, it clones a scripted expert.
# Usage: scripts/robot_maniskill.sh [--gpu] [DEMONSTRATIONS] [key=value ...]
exec "$BASH" "$(dirname -- "${BASH_SOURCE[0]}")/launch.sh" robot_maniskill "$@"
