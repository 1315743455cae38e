"""Runs an algorithm's parts on written groups, with no model."""

from types import SimpleNamespace

from mmrl.algorithms.algorithm import Algorithm
from mmrl.config.recipes import config_from


def prepared(groups, values=None, **keys):
    """The batch that these keys of `algorithm` make of the groups. `values` stands for the critic."""
    return Algorithm(config_from({"algorithm": keys}), SimpleNamespace(values=values)).prepare(groups)
