"""Trains as `tests.engines.on_ranks` does, and writes each update's gaps beside the run."""

import json
import sys
from pathlib import Path
from unittest.mock import patch

import torch

from mmrl.ranks import Ranks
from mmrl.training.learner import Learner
from tests.engines import on_ranks


def largest_gap(learner, samples):
    pairs = learner.score(samples).items()
    return max((found.log_probs - torch.tensor(own.step.log_probs)).abs().max().item() for own, found in pairs)


def train(recipe, overrides):
    """After an update, the gap of the same responses is what an engine that missed it would show."""
    gaps, update = [], Learner.update

    def watched(learner, batch, step):
        synced = largest_gap(learner, batch.samples)
        stats = update(learner, batch, step)
        gaps.append((synced, largest_gap(learner, batch.samples)))
        return stats

    with patch.object(Learner, "update", watched):
        on_ranks.train(recipe, overrides)
    if Ranks.from_launcher().is_first:
        Path(f"{overrides['run.dir']}.gaps").write_text(json.dumps(gaps))


if __name__ == "__main__":
    for recipe, overrides in json.loads(Path(sys.argv[1]).read_text()):
        train(recipe, overrides)
