"""The start-up check of numerics: training and sampling must give the log-probs of the model's own forward pass."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mmrl.config.schema import RolloutConfig
from mmrl.errors import InputError
from mmrl.log import log
from mmrl.models.decoding.batch import Row, Shape, upload
from mmrl.models.decoding.prefill import EpisodeCache
from mmrl.models.families.generic import TOKEN_TYPES
from mmrl.models.packing import TokenSequence
from mmrl.models.plain_path import PlainPath
from mmrl.models.policy import Policy
from mmrl.models.prompt_check import ProbeChat
from mmrl.models.unsupported import refusing, unsupported
from mmrl.types import Action, Step

_ANSWER = "It is a red square, and a blue one."
_LENGTH = 8
NOISE_MARGIN = 4  # a tolerance is so many times the measured rounding noise
_NEED_ONE_DTYPE = {
    *(functional.linear, functional.conv1d, functional.conv2d, functional.conv3d),
    *(functional.layer_norm, functional.rms_norm, functional.group_norm, functional.scaled_dot_product_attention),
    *(torch.matmul, Tensor.matmul, torch.bmm, torch.einsum),
}


class _InFloat32(TorchFunctionMode):
    """Widens half-precision weights one operation at a time, so that the model is never held in float32."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def wide(value: Any) -> Any:
            return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value

        if function in _NEED_ONE_DTYPE:
            return function(*map(wide, args), **{name: wide(value) for name, value in (kwargs or {}).items()})
        result = function(*args, **kwargs or {})
        return wide(result) if function is functional.embedding else result


@torch.no_grad()
def check_family(policy: Policy) -> None:
    """Refuses a model on which the plain path is wrong, and gives up cached image features if only they are.

    In bfloat16 a real model's log-probs move by about 0.1 through rounding alone, which would hide small faults. So the
    arithmetic is float32, unless the model has an operation that cannot be widened.
    """
    if policy.dtype == torch.float32:
        return _check(policy, nullcontext, jitter=1e-6, least_tolerance=1e-3)
    try:
        return _check(policy, _InFloat32, jitter=1e-6, least_tolerance=1e-2)  # some models still round in places
    except InputError as error:
        if error.__cause__ is None:  # a difference, and no failure
            raise
    return _check(policy, policy.autocast, jitter=torch.finfo(policy.dtype).eps, least_tolerance=1e-2)


def _check(
    policy: Policy, arithmetic: Callable[[], AbstractContextManager[Any]], jitter: float, least_tolerance: float
) -> None:
    family, probes = policy.family, policy.renderer.probes
    kind = family.config.model_type
    answer = tuple(family.processor.tokenizer.encode(_ANSWER, add_special_tokens=False)[:_LENGTH])
    steps = [Step(probe.context, Action(answer)) for probe in probes]
    with refusing(kind, "its own forward pass"), arithmetic():
        policy.share_context(False)
        own = _own_log_probs(policy, probes, answer, jitter=0)
        noise = _difference(_own_log_probs(policy, probes, answer, jitter), own)
    tolerance = max(NOISE_MARGIN * noise, least_tolerance)

    def compare(path: PlainPath) -> None:
        for doing, states in (("scoring a batch", _scored), ("decoding with a cache", _decoded)):
            with refusing(kind, doing), arithmetic():
                found = _log_probs(policy, states(path, steps, policy.device))
            if not (difference := _difference(found, own)) <= tolerance:
                raise unsupported(
                    kind,
                    f"{doing} gives log-probs that differ from those of its own forward pass by {difference:.2g}, "
                    f"where rounding explains {tolerance:.2g}",
                )

    compare(PlainPath(family, policy.vision))
    try:
        if family.reuses_features and family.sees_images:
            compare(PlainPath(family, policy.vision, reuses_features=True))
    except InputError:
        family.reuses_features = False
        log.info("This model's images are encoded at every pass, because its features cannot be cached.")
    policy.vision.clear_cache()


def _own_log_probs(policy: Policy, probes: Sequence[ProbeChat], answer: tuple[int, ...], jitter: float) -> Tensor:
    """Reference log-probs [probes, answer, vocabulary], from the unmodified model on one unpadded chat at a time.

    Embeddings and pixels are moved by the share `jitter`, so that every later layer rounds differently.
    """

    def moved(values: Tensor) -> Tensor:
        signs = torch.randint(-1, 2, values.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        return (values * (1 + jitter * signs.to(values.device))).to(values.dtype)

    found = []
    for probe in probes:
        inputs = {name: own.to(policy.device) if isinstance(own, Tensor) else own for name, own in probe.inputs.items()}
        inputs.pop("labels", None)
        inputs["input_ids"] = torch.tensor([probe.own_tokens + answer[:-1]], device=policy.device)
        for name in inputs.keys() & {"attention_mask", *TOKEN_TYPES}:
            inputs[name] = functional.pad(inputs[name], (0, len(answer) - 1), value=int(name == "attention_mask"))
        inputs |= {name: moved(inputs[name]) for name in inputs.keys() & {"pixel_values"}}
        with policy.model.get_input_embeddings().register_forward_hook(lambda _, __, output: moved(output)):
            found.append(policy.model(**inputs, use_cache=False).logits[0, -len(answer) :].float().log_softmax(-1))
    return torch.stack(found)


def _scored(path: PlainPath, steps: Sequence[Step], device: torch.device) -> Tensor:
    return torch.unflatten(path.hidden_states(steps), 0, (len(steps), -1))


def _decoded(path: PlainPath, steps: Sequence[Step], device: torch.device) -> Tensor:
    """Hidden states from cached decoding. Each prompt has two rows, of which one leaves, as in sampling."""
    rows = [Row(number, TokenSequence(steps[number // 2].context), limit=1) for number in range(2 * len(steps))]
    decoder = path.decoder(EpisodeCache(0), RolloutConfig())
    first = decoder.arrange(rows, Shape(len(rows)))
    assert first is not None
    decoder.arrange(rows[::2], Shape(len(steps)))
    states = [first[::2]]
    for place, token in enumerate(steps[0].action.tokens[:-1]):
        states.append(decoder.advance(*upload(device, [token] * len(steps), [place] * len(steps))))
    return torch.stack(states, dim=1)


def _log_probs(policy: Policy, hidden: Tensor) -> Tensor:
    return policy.family.finish_logits(policy.model.get_output_embeddings()(hidden).float()).log_softmax(-1)


def _difference(found: Tensor, expected: Tensor) -> float:
    """The largest of the chats' mean absolute differences. Tokens that the model rules out do not count."""
    return (found - expected).abs().where(expected > -1e4, 0).mean((1, 2)).max().item()
