"""An advantage with options: it favours a group's best rollouts, which keeps rare successes alive.

mmrl train image_qa data.train=rows.jsonl algorithm.advantage=rewards/risk_seeking.py:risk_seeking algorithm.risk=4
"""

from torch import Tensor

import mmrl


@mmrl.needs("group")
def risk_seeking(rewards: Tensor, risk: float = 2.0, largest: float = 3.0) -> Tensor:
    """One group's rewards [G], to its advantages [G]. As `risk` nears 0, they are the centred rewards."""
    shares = (risk * rewards).softmax(0) * len(rewards)
    return ((shares - 1) / risk).clamp(max=largest)
