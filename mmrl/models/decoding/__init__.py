"""Samples responses token by token: the loop, the KV caches, and the step through the model."""
