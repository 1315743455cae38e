"""What tells each method from plain GRPO in a run on questions, judged from the batches that it trained on."""

from dataclasses import dataclass

import numpy as np
import torch
from pytest import approx  # noqa: PT013
from scipy import stats

from mmrl.algorithms.batch import Batch, TokenBatch


@dataclass
class Trace:
    """A run's batches and metrics, one of each a step."""

    batches: list[Batch]
    metrics: list[dict]
    vocabulary = 256  # the tiny models' first tokens, none of which is banned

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

    def term(self, name, step=1):
        return next((term for term in self.batches[step - 1].terms if term.name == name), None)

    def logged(self, metric):
        return [step[metric] for step in self.metrics if metric in step]

    def distils(self, beta=None, top_k=None):
        """Whether the first step's term compares two distributions so, or without a `beta` only sampled tokens."""
        term, samples = self.term("distill_loss"), self.batches[0].samples[:1]
        if term is None or (term.divergence is None) != (beta is None):
            return False
        if beta is None:
            return True
        # Found by asking it about two students, since the teacher's distribution is its own affair.
        compare, vocabulary = term.divergence(samples), self.vocabulary
        student = torch.zeros(1, vocabulary).index_fill(1, torch.arange(5), 3.0).log_softmax(-1).requires_grad_()
        compare(student, slice(1)).backward()
        is_bounded = compare(torch.eye(vocabulary)[:1].log(), slice(1)) < np.log(2)
        return is_bounded == (beta == 0.5) and student.grad.count_nonzero() == (top_k or vocabulary)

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


def guided(group):
    return [sample for sample in group if sample.step.action.guided]


def written(group):
    return [sample for sample in group if sample.episode and sample.step.action.written]


def hints_failed_groups(run):
    """The hinted rollouts join a group that failed, and train on its own prompt."""
    hinted = [group for group in run.groups if guided(group)]
    plain = [[sample for sample in group if sample not in guided(group)] for group in hinted]
    is_shared = all(len({sample.step.context for sample in group}) == 1 for group in hinted)
    return bool(hinted) and is_shared and not any(map(solved, plain)) and {len(group) for group in hinted} == {4}


def prefixes(run):
    """How much of the demonstration each group began with."""
    lengths = [{sample.step.action.forced for sample in group} for group in run.groups]
    is_given = all(s.step.action.text.startswith("red" * s.step.action.forced) for s in run.samples)
    return {own.pop() for own in lengths} if is_given and {len(own) for own in lengths} == {1} else set()


def mixes(run, step, mu):
    return [(term.name, term.weight) for term in run.batches[step - 1].terms] == [
        ("policy_loss", approx(1 - mu)),
        ("sft_loss", approx(mu)),
    ]


def learns_mu_from_other_tasks(run):
    mus, trained = run.logged("sft/mu"), {sample.task.id for sample in run.samples}
    return len(set(mus)) > 3 and mus[0] == 0.5 and mixes(run, 11, mus[-1]) and len(trained) == 5


def has_step_rewards(run, first_loss):
    losses, last = run.logged("advantage/reward_model_loss"), run.groups[-8:]
    differs = any(len({s.advantage for s in group if s.episode.solved}) > 1 for group in last)
    return differs and losses[0] == approx(first_loss, abs=0.2) and losses[-1] < losses[0]


def shares_rewards_among_variants(run):
    rewards = [[[sample.episode.reward for sample in group] for group in batch.groups] for batch in run.batches]
    return all(own == [approx(own[0])] * 3 for own in rewards) and any(run.scores("variants"))


def adapts_thinking(run):
    closed = [sample for group in run.groups for sample in guided(group)]
    return (
        len(closed) == len(run.groups)
        and all(sample.step.action.text.startswith("<think>\n</think>") for sample in closed)
        and all(sample.advantage == approx(0.05) for sample in closed)  # nothing is solved, before or after
        and run.slopes_are([0.5], [1.0], [-1])
    )


def seeks_the_hardest(run):
    """After the first steps, each draws only the tasks that were solved least."""
    rates, is_hardest = dict.fromkeys("123456", 0.5), []
    for batch in run.batches:
        is_hardest += [rates.get(group[0].task.id) == min(rates.values()) for group in batch.groups]
        rates |= {group[0].task.id: solved(group) / 6 for group in batch.groups}
    return all(is_hardest)


def pass_2(rewards):
    failures = (1 - rewards).sum(1, keepdims=True)
    missed = failures * (failures - 1) / 30
    return (missed - (1 - rewards) * (failures - 1) / 5) / (np.sqrt(missed * (1 - missed)) + 1e-6) * (missed > 0)


def is_drpos(run):
    mixed = [group for group in run.groups if 0 < solved(group) < 6]
    totals = [sum(s.advantage for s in group if s.episode.solved == right) for group in mixed for right in (1, 0)]
    return totals == approx([1, -1] * len(mixed)) and run.slopes_are([1.0], [1.0], [-6])


def discounts_earlier_steps(run):
    groups = run.batches[0].groups
    returns = np.array(
        [[s.episode.reward * (1 if s.step is s.episode.steps[-1] else 0.995) for s in g] for g in groups]
    )
    return returns.shape[1] == 12 and np.allclose(
        [[s.advantage for s in g] for g in groups], standardised(returns), atol=1e-4
    )


def branches_after_a_result(run):
    """Some of a group's six rollouts share another's first step, and so the very context of their second."""
    seconds = [[s.step.context for s in group if s.step is not s.episode.steps[0]] for group in run.batches[0].groups]
    return {len(own) for own in seconds} == {6} and 3 <= np.mean([len(set(own)) for own in seconds]) < 5.5


SIGNATURES = {
    "iter_research": discounts_earlier_steps,
    "agentic_rpo": branches_after_a_result,
    "distill": lambda run: run.distils(1) and not any(sample.advantage for sample in run.samples),
    "gkd": lambda run: run.distils(0.5) and len(run.imitation(1)) == 4 and not any(run.has("sft_loss")),
    "top k": lambda run: run.distils(1, top_k=5) and run.advantages_are(standardised),
    "sampled": lambda run: run.distils(),
    "sdft": lambda run: run.distils(0.5, top_k=100) and run.metrics[0]["distill_loss"] > 0,
    "sdpo": lambda run: (
        run.distils()
        and all(
            batch.terms[-1].can_move(sample) == (solved(group) > sample.episode.solved)
            for batch in run.batches
            for group in batch.groups
            for sample in group
        )
    ),
    "guide": hints_failed_groups,
    "egsr": hints_failed_groups,
    "luffy": lambda run: all(len(written(group)) == 1 and len(group) == 6 for group in run.groups),
    "ampo": lambda run: (
        any(map(written, run.groups))
        and all(solved(group) == 1 and written(group)[0].kind == "expert" for group in run.groups if written(group))
    ),
    "dr_po": lambda run: prefixes(run) == {0, 1},
    "seele": lambda run: prefixes(run) == {0, 1} and run.logged("sampling/prefix")[-1] < 0.4,
    "chord": lambda run: mixes(run, 1, 0.9) and mixes(run, 11, 0.05 + 0.85 * (1 + np.cos(np.pi / 20)) / 2),
    "chord_phi": lambda run: mixes(run, 11, 0.1) and run.metrics[0]["sft_loss"] < 0.25,
    "amft": learns_mu_from_other_tasks,
    "segment_po": lambda run: any(len(set(sample.token_advantages)) > 1 for sample in run.batches[0].samples),
    "prime": lambda run: has_step_rewards(run, np.log(2)) and bool(run.samples[0].token_advantages),
    "oprl": lambda run: has_step_rewards(run, np.log(2)) and not run.samples[0].token_advantages,
    "spa_rl": lambda run: has_step_rewards(run, run.metrics[0]["reward"]),
    "pass_k": lambda run: run.advantages_are(pass_2),
    "dars": lambda run: all((len(g) > 6) == (solved(g[:6]) < 3) for g in run.groups) and max(map(len, run.groups)) > 6,
    "d3s": lambda run: [len(run.batches[step].groups[0]) for step in (0, 10)] == [2, 6],
    "exgrpo": lambda run: any(len({sample.step.action.version for sample in group}) == 2 for group in run.groups),
    "noisy_rollout": lambda run: all(len(guided(g)) == 3 and len({s.step.context for s in g}) == 1 for g in run.groups),
    "papo": lambda run: all(run.has("papo_loss")),
    "autothink": lambda run: {sample.episode.reward for sample in run.samples} == {1, -2},  # none thinks
    "adapt_think": adapts_thinking,
    "laser_d": lambda run: len(set(run.logged("laser_d/easy"))) == 2 and set(run.scores("laser_d")) == {-0.5, 0, 0.5},
    "drpo": is_drpos,
    "difficulty": seeks_the_hardest,
    "variants": shares_rewards_among_variants,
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
