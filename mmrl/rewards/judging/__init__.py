"""Judges: models that grade responses, in this process or behind an endpoint. A reward model is a trained one."""
