"""A loss that needs the reference and logs a metric: REINFORCE, with a squared penalty on moving from the start.

mmrl train image_qa data.train=rows.jsonl algorithm.loss=rewards/anchored.py:anchored algorithm.anchor=0.1
"""

from collections.abc import Callable

from torch import Tensor

import mmrl


@mmrl.needs("reference")
def anchored(tokens: mmrl.TokenBatch, log: Callable[[str, Tensor], None], anchor: float = 0.05) -> Tensor:
    """A loss for each token, [T]."""
    drift = tokens.log_probs - tokens.reference_log_probs
    log("drift", drift.abs())
    return -tokens.advantages * tokens.log_probs + anchor * drift**2
