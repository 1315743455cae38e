"""Compares a policy on the device with the plain path in float32 on the CPU, which the tests hold to transformers'."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpu_parts.checks import Trial, require
from mmrl.models.language_policy import LanguagePolicy
from mmrl.models.path_choice import choose_path
from mmrl.models.request import Request
from mmrl.rollout.sampler import LocalSampler
from mmrl.types import Action, Observation, Step
from tests.support.policies import ask, gradient, make_groups, make_policy, steps_of
from tests.support.rows import picture

LENGTHS = (1, 19, 7, 40)
SAMPLED = 40  # tokens, so that the answers' cache has to grow
MARGIN = 3  # in bfloat16, over the error of the model's own forward pass
FLOAT32_TOLERANCE = 1e-3


class Outputs(NamedTuple):
    """The log-probs of fixed answers and the gradient of an update on them, on the CPU."""

    log_probs: Tensor
    gradient: Tensor

    def errors(self, expected: "Outputs") -> tuple[float, float]:
        """The mean error of a log-prob, and the gradient's error over its length."""
        relative = (self.gradient - expected.gradient).norm() / expected.gradient.norm()
        return (self.log_probs - expected.log_probs).abs().mean().item(), relative.item()


def prompts(first: str = "red", second: str = "blue") -> list[Observation]:
    several = picture(second, (60, 115)), picture(first, (230, 140), seed=1)
    return [ask("What colour is this?", picture(first, (170, 60))), ask("And these?", *several)]


def outputs(policy: LanguagePolicy, *colours: str) -> Outputs:
    groups = make_groups(policy, prompts(*colours), LENGTHS)
    with torch.no_grad():
        log_probs = policy.log_probs(steps_of(groups))
    return Outputs(log_probs.float().cpu(), gradient(policy, groups)[0].float().cpu())


def sampling_error(policy: LanguagePolicy, reference: LanguagePolicy) -> float:
    """The mean error of the log-probs that the sampler reports for its own tokens."""

    def contexts(own: LanguagePolicy) -> list:
        return [context for prompt in prompts() for context in [own.renderer.start(prompt)] * 4]

    requests = [Request(context, seed) for seed, context in enumerate(contexts(policy))]
    actions: Sequence[Action] = LocalSampler(policy).sample(requests)
    with torch.no_grad():
        expected = reference.log_probs([Step(*pair) for pair in zip(contexts(reference), actions, strict=True)])
    return (torch.tensor([value for action in actions for value in action.log_probs]) - expected).abs().mean().item()


def check_exactness(trial: Trial, model: str) -> None:
    """The figures of bfloat16 are errors over the plain path's own in bfloat16, so 1 is as good as transformers."""
    figures, sampling = trial.figures, {"rollout.max_new_tokens": SAMPLED}
    reference = make_policy(model, sampling | {"model.device": "cpu"}, shared=False)
    expected = outputs(reference)

    def on_device(dtype: str) -> LanguagePolicy:
        policy = make_policy(model, sampling | {"model.device": trial.bench.device, "model.dtype": dtype}, shared=False)
        policy.load_weights({name: weight.detach() for name, weight in reference.trained.items()})
        return policy

    def share(policy: LanguagePolicy) -> None:
        choose_path(policy, True, policy.renderer.start(prompts()[0]))
        require(policy.shares_context, f"In {policy.dtype}, a run would give up the shared path.")

    policy = on_device("bfloat16")
    rounding, gradient_rounding = outputs(policy).errors(expected)
    share(policy)
    error, gradient_error = outputs(policy).errors(expected)
    figures.update(rounding=rounding, log_probs=error / rounding)
    figures.update(gradient=gradient_error / gradient_rounding, sampler=sampling_error(policy, reference) / rounding)
    figures["control"] = outputs(policy, "blue", "red").errors(expected)[0] / rounding

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # or the tower's convolution rounds to 10 bits
        share(policy := on_device("float32"))
        figures["float32"] = (
            torch.tensor([*outputs(policy).errors(expected), sampling_error(policy, reference)]).max().item()
        )

    require(figures["float32"] <= FLOAT32_TOLERANCE, f"In float32, the error is over {FLOAT32_TOLERANCE}.")
    for name in ("log_probs", "gradient", "sampler"):
        require(figures[name] <= MARGIN, f"In bfloat16, `{name}` is over {MARGIN} times the plain path's error.")
    require(figures["control"] > MARGIN, "Other colours in the prompt would pass too, so rounding hides too much.")
