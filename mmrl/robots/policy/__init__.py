"""Policies that act in chunks of continuous moves."""
