"""What tells each method from plain GRPO in a run on questions, judged from the batches that it trained on."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import stats

from mmrl.algorithms.batch import Batch, TokenBatch


@dataclass
class Trace:
    """A run's batches and metrics, one of each a step."""

    batches: list[Batch]
    metrics: list[dict]

    def advantages_are(self, formula):
        """Whether the first step's are `formula` of its rewards, both [groups, rollouts]."""
        groups = self.batches[0].groups
        rewards = np.array([[sample.episode.reward for sample in group] for group in groups])
        return np.allclose([[sample.advantage for sample in group] for group in groups], formula(rewards), atol=1e-4)

    def slopes_are(self, ratios, advantages, expected):
        """Whether the policy loss has this gradient by the log-probs of one response with these ratios."""
        log_probs, term = torch.tensor(ratios).log().requires_grad_(), self.batches[0].terms[0]
        tokens = TokenBatch(log_probs, torch.zeros(len(ratios)), torch.tensor(advantages), torch.tensor([len(ratios)]))
        term.token_loss(tokens, **term.calibration(tokens) if term.calibration else {}).sum().backward()
        return np.allclose(log_probs.grad, expected, atol=1e-4)

    def weights_are(self, expected):
        """Of a token of a response of one token, and of one of two."""
        return np.allclose(self.batches[0].terms[0].aggregation([1, 2]), expected)

    @property
    def groups(self):
        return [group for batch in self.batches for group in batch.groups]

    @property
    def samples(self):
        return [sample for group in self.groups for sample in group]

    def scores(self, name):
        return [sample.episode.scores.get(name, 0) for sample in self.samples if sample.episode]

    def has(self, metric):
        return [metric in step for step in self.metrics]

    def imitation(self, step):
        """The weights of a step's demonstrations."""
        return [sample.weight for sample in self.batches[step - 1].samples if sample.kind == "demonstration"]


def solved(group):
    return sum(sample.episode.solved for sample in group if sample.episode)


def centred(rewards):
    return rewards - rewards.mean(1, keepdims=True)


def standardised(rewards):
    return centred(rewards) / (rewards.std(1, ddof=1, keepdims=True) + 1e-6)


def around_the_median(rewards):
    differences = rewards - np.median(rewards, 1, keepdims=True)
    return differences / (abs(differences).mean(1, keepdims=True) + 1e-6)


def beta_normalised(rewards):
    rates = rewards.mean(1, keepdims=True)
    mean = rates.mean()
    k = mean * (1 - mean) / rates.var(ddof=1) - 1
    return centred(rewards) / stats.beta(max(1, 1 + k * mean / 3), max(1, 1 + k * (1 - mean) / 3)).pdf(rates)


def is_whitened_by_token(run):
    by_token = [sample.advantage for sample in run.batches[0].samples for _ in range(sample.length)]
    return np.allclose([np.mean(by_token), np.std(by_token, ddof=1)], [0, 1], atol=1e-4)


def keeps_the_uncertain_tokens(run):
    select = run.batches[0].terms[0].selection
    return bool(select) and torch.cat(select(torch.arange(10.0).split(1))).tolist() == [False] * 3 + [True] * 7


def imitates_where_few_succeed(run):
    return all((solved(group) < 2) == (group[-1].kind == "demonstration") for group in run.groups)


def imitates_by_the_share_that_failed(run):
    shares = np.array([1 - solved(group) / 6 for group in run.batches[0].groups])
    expected = shares[shares > 0] * np.mean(shares > 0)
    return len(run.imitation(1)) == len(expected) and np.allclose(run.imitation(1), expected)


SIGNATURES = {
    "grpo": lambda run: run.advantages_are(standardised) and run.weights_are([1 / 2, 1 / 4]),
    "dr_grpo": lambda run: run.advantages_are(centred) and run.weights_are([1 / 4, 1 / 4]),
    "dapo": lambda run: all(0 < solved(group) < 6 for group in run.groups) and run.slopes_are([1.25], [1.0], [-1.25]),
    "rloo": lambda run: run.advantages_are(lambda r: r - (r.sum(1, keepdims=True) - r) / 5),
    "reinforce_pp": lambda run: is_whitened_by_token(run) and run.weights_are([1 / 3, 1 / 3]),
    "lite_ppo": lambda run: run.advantages_are(lambda r: centred(r) / r.std(ddof=1)),
    "ngrpo": lambda run: run.advantages_are(lambda r: standardised(np.c_[r, np.ones(4)])[:, :-1]),
    "maxrl": lambda run: run.advantages_are(lambda r: centred(r) / (r.mean(1, keepdims=True) + 1e-6)),
    "guided": imitates_by_the_share_that_failed,
    "bnpo": lambda run: run.advantages_are(beta_normalised),
    "spo": lambda run: run.advantages_are(lambda r: (r - r.mean()) / r.std(ddof=1)) and len(run.groups) == 11 * 24,
    "ppo": lambda run: all(run.has("value_loss")) and np.mean([s.value for s in run.batches[-1].samples]) > 0.3,
    "gspo": lambda run: run.slopes_are([2, 0.5], [1.0, 1], [-1, -1]),
    "cispo": lambda run: run.slopes_are([2.0, 9], [1.0, 1], [-2, -5]),
    "bapo": lambda run: run.slopes_are([1.5, 0.5], [1.0, -2.1], [-1.5, 0]),
    "reinforce_ada": lambda run: all(solved(group) == 3 for group in run.batches[0].groups),
    "gigpo": lambda run: run.advantages_are(lambda r: 2 * standardised(r)),
    "ui_s1": lambda run: run.advantages_are(lambda r: 2 * standardised(r)),
    "arpo": lambda run: run.slopes_are([1.29], [1.0], [-1.29]),  # its replay is tested in an environment
    "spear": lambda run: any(run.has("self_imitation_loss")) and any(run.scores("exploration")),
    "rlinf_vla": lambda run: all((0 < solved(group) < 6) == bool(group[0].weight) for group in run.groups),
    "rl_co": lambda run: all(run.has("sft_loss")) and run.batches[0].terms[-1].weight == 0.1,
    "knapsack": lambda run: max(map(len, run.groups)) > 6 > min(map(len, run.groups)),
    "dump": lambda run: any(len({group[0].task.source for group in batch.groups}) == 1 for batch in run.batches),
    "dart": lambda run: max(map(len, run.groups)) == 6 > min(map(len, run.groups)),
    "replay": lambda run: any(sample.kind == "rollout" and not sample.episode for sample in run.samples),
    "care": lambda run: set(run.scores("care")) == {0, 0.5},
    "k1": lambda run: np.mean(run.scores("kl")) < 0 and not any(run.has("kl")),
    "k2, entropy": lambda run: all(run.has("kl") + run.has("entropy_loss")) and run.weights_are([1 / 2, 1 / 2]),
    "high entropy": keeps_the_uncertain_tokens,
    "own advantage": lambda run: run.advantages_are(around_the_median),
    "constant": lambda run: run.imitation(1) == run.imitation(11) == [1] * 4,
    "ahpo": imitates_where_few_succeed,
    "ghpo": lambda run: any("A solution begins" in sample.task.prompt.text for sample in run.samples),
    "decay": lambda run: [run.imitation(step) for step in (1, 2, 3)] == [[1] * 4, [0.5] * 4, []],
    "sasr": lambda run: run.has("policy_loss")[:2] == [False] * 2 and any(run.has("policy_loss")),
}
