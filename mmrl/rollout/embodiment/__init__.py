"""Before a robot's policy is built: gathers its demonstrations, and settles its cameras, units and conventions."""

from mmrl.rollout.embodiment.settling import settle

__all__ = ["settle"]
