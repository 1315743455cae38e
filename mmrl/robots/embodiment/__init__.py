"""Before a robot's policy is built: gathers its demonstrations, and settles its cameras, units and conventions."""

from mmrl.robots.embodiment.resolving import settle

__all__ = ["settle"]
