"""Reads a source's files, turns their rows into tasks, and splits them."""
