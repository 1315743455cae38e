"""Runs an algorithm's parts on written groups, and records what they make in a real run."""

from types import SimpleNamespace

from mmrl.algorithms.algorithm import Algorithm
from mmrl.config.recipes import config_from
from mmrl.training.schedule import Stage


def prepared(groups, values=None, **keys):
    """The batch that these keys of `algorithm` make of the groups. `values` stands for the critic."""
    return Algorithm(config_from({"algorithm": keys}), SimpleNamespace(values=values)).prepare(groups)


def recorded_batches(monkeypatch):
    """A list that gains each batch that a run trains on."""
    batches, update = [], Stage.update
    monkeypatch.setattr(Stage, "update", lambda stage, batch: batches.append(batch) or update(stage, batch))
    return batches
