"""Rollouts: sampling actions, and running episodes in their environments."""
