"""Checks that run before the first step, and find what would waste a run."""
