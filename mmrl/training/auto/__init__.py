"""Derives the keys that a recipe sets to `auto`, and says why each got its value."""
