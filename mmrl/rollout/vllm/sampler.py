"""The vLLM sampler, which syncs the policy's weights to an engine and checks its log-probs after each sync."""

import sys
import threading
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import PIL.Image
import torch

from mmrl.config.schema import Config, RolloutConfig
from mmrl.errors import RunError
from mmrl.models.decoding.loop import Response
from mmrl.models.language_policy import LanguagePolicy
from mmrl.models.packing import matching_length
from mmrl.models.request import Pause, Request
from mmrl.models.sizes import sleep_level
from mmrl.ranks import Ranks
from mmrl.rollout.sampler import Sampler, finite, rows_of_a_step
from mmrl.rollout.vllm.messages import (
    Claim,
    Commit,
    Distribution,
    Endpoint,
    EngineSpec,
    Generate,
    Load,
    Message,
    Sleep,
    Tensors,
)
from mmrl.rollout.vllm.prompts import PromptBuilder
from mmrl.rollout.vllm.weights import LanguageWeights
from mmrl.seeds import generator
from mmrl.types import Action, Context, Image, Observation, Step, Text

# Of the mean gap in log-prob, at temperature 1.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.15}
_PROBES, _PROBE_TOKENS = 4, 16
SLICE_TOKENS = 128  # of each response, between two chances to pause


@dataclass(frozen=True)
class _Synced:
    revision: int
    version: int
    rollout: RolloutConfig


class VllmSampler(Sampler):
    """Samples with a vLLM engine. It starts asleep, and `refresh` gives the engine whichever weights it lacks."""

    def __init__(
        self, policy: LanguagePolicy, config: Config, engine: Endpoint, ranks: Ranks, will_shard: bool = False
    ) -> None:
        self._policy, self._engine, self._sleep_level = policy, engine, sleep_level(config)
        self._ranks = ranks
        self._sends = ranks.is_first or config.vllm.url is None  # a server is shared by all ranks
        self._weights = LanguageWeights(policy, on_host=self._sends and config.vllm.url is not None)
        self._prompts = PromptBuilder(policy, needs_copy=will_shard or config.rollout.staleness > 0)
        self._banned = policy.head.banned.tolist()
        self._stops = sorted(policy.family.stop_token_ids())
        self._probe = _probe_context(policy)
        self._run, self._sync = ranks.first(lambda: uuid.uuid4().hex), 0
        self._synced: _Synced | None = None
        self._has_layers = self._is_asleep = False  # the engine starts from random weights
        self._lock = threading.Lock()
        self._send(Claim(run=self._run, shape=EngineSpec.of(policy.family, config.model, policy.dtype)), {})
        self.sleep()

    def sample(self, requests: Sequence[Request], pause: Pause | None = None) -> list[Action]:
        with self._lock:
            if self._synced is None:
                raise RunError("vLLM does not hold the policy's weights: it is asleep, or the last sync failed.")
            return self._in_slices(requests, self._synced, pause) if pause else self._generate(requests, self._synced)

    def refresh(self) -> None:
        policy, before = self._policy, self._synced
        now = _Synced(policy.revision, policy.version, policy.rollout)
        if now == before:
            return
        with self._lock:
            self._synced, self._is_asleep = None, False
            if before is None or (before.revision, before.rollout) != (now.revision, now.rollout):
                self._ranks.gather(None)  # until no rank is sampling
                if before is None or before.revision != now.revision:
                    self._prompts.take_weights()
                    if self._weights.are_trained or not self._has_layers:
                        self._send_layers()
                self._commit(now.rollout)
                self._verify(now)
            self._synced = now

    def sleep(self) -> None:
        if not self._sleep_level or self._is_asleep:
            return
        with self._lock:
            level = self._sleep_level if self._has_layers else 2  # random weights are not worth a copy on the host
            self._synced, self._is_asleep, self._has_layers = None, True, level == 1
            self._send(Sleep(run=self._run, level=level), {})

    def close(self) -> None:
        self._engine.close()

    def _send(self, message: Message, tensors: Tensors) -> None:
        """Sends a message. If that fails, all ranks stop here, and none is left waiting for the next weights."""
        self._ranks.each(lambda: self._engine.call(message, tensors) if self._sends else None)

    def _send_layers(self) -> None:
        for bucket in self._weights.buckets():
            self._send(Load(run=self._run), bucket)
        self._has_layers = True

    def _commit(self, rollout: RolloutConfig) -> None:
        self._sync += 1
        distribution = Distribution(
            temperature=rollout.temperature,
            top_p=rollout.top_p,
            min_tokens=rollout.min_new_tokens,
            banned=self._banned,
            stops=self._stops,
        )
        commit = Commit(run=self._run, sync=self._sync, distribution=distribution, lora_scale=self._weights.lora_scale)
        self._send(commit, self._weights.adapter())

    def _verify(self, now: _Synced) -> None:
        """Compares the engine's log-probs with the trainer's on a test question, with an image if it can see."""
        requests = [Request(self._probe, seed, max_new_tokens=_PROBE_TOKENS) for seed in range(_PROBES)]
        actions = self._ranks.each(partial(self._generate, requests, now))[self._ranks.number]
        with torch.no_grad():
            expected = self._policy.log_probs([Step(self._probe, action) for action in actions]).cpu()
        found = expected.new_tensor([log_prob for action in actions for log_prob in action.log_probs])
        gap = (found - expected).abs().mean().item()
        tolerance = TOLERANCES[self._policy.dtype] / min(1, now.rollout.temperature)

        def judge() -> None:
            if not gap <= tolerance:
                raise RunError(
                    f"With the weights of step {now.version}, vLLM's log-probs differ from the trainer's by {gap:.2g} "
                    f"a token, where rounding explains {tolerance:.2g}. Check that vllm.options leaves the model's "
                    "arithmetic alone and that a server was started from this recipe, or set rollout.sampler=local."
                )

        self._ranks.each(judge)

    def _in_slices(self, requests: Sequence[Request], synced: _Synced, pause: Pause) -> list[Action]:
        """Asks for a few tokens at a time. Until the weights change, the prefix cache holds the earlier ones."""
        actions = [request.resumed or Action(version=synced.version, paused=True) for request in requests]
        rows = rows_of_a_step(synced.rollout, self._ranks.count)
        while running := [index for index, action in enumerate(actions) if action.paused][:rows]:
            resumed = [replace(requests[index], resumed=actions[index]) for index in running]
            for index, action in zip(running, self._generate(resumed, synced, SLICE_TOKENS), strict=True):
                actions[index] = action
            if pause({index: actions[index] for index in running if not actions[index].paused}):
                break
        return actions

    def _generate(self, requests: Sequence[Request], synced: _Synced, most: int = sys.maxsize) -> list[Action]:
        """Adds up to `most` tokens to each response, in one call of the engine."""

        def asked(request: Request) -> tuple[Context, tuple[int, ...], int]:
            """Its context, the tokens that its response has, and how many more it may have."""
            begun = request.resumed.tokens if request.resumed else ()
            limit = request.max_new_tokens or synced.rollout.max_new_tokens
            return request.context, begun, max(1, limit - len(begun))

        prompts = [
            self._prompts.prompt(context, begun, [own.seed for own in run], min(left, most))
            for (context, begun, left), run in groupby(requests, asked)
        ]
        features = self._prompts.features([request.context for request in requests])
        answers = self._engine.call(Generate(run=self._run, sync=self._sync, prompts=prompts), features)
        for prompt, answer in zip(prompts, answers, strict=True):
            _check_prompt(prompt.tokens, answer.prompt)
        actions = []
        for request, own in zip(requests, (own for answer in answers for own in answer.completions), strict=True):
            *_, left = asked(request)
            response = Response(own.tokens, own.log_probs, own.tokens[-1] in self._stops or len(own.tokens) == left)
            actions.append(self._policy.action(request, response, synced.version))
        return finite(actions, self._policy.dtype)


def _probe_context(policy: LanguagePolicy) -> Context:
    noise = PIL.Image.fromarray(generator("probe").integers(0, 256, (56, 84, 3), dtype="uint8"))
    shown = [Image(noise)] if policy.family.sees_images else []
    return policy.renderer.start(Observation((*shown, Text("What could this be? Describe it."))))


def _check_prompt(sent: list[int], ran: list[int]) -> None:
    if ran != sent:
        place = matching_length(ran, sent)
        raise RunError(
            f"vLLM ran a prompt of {len(ran)} tokens where the trainer's has {len(sent)}, and they part at "
            f"token {place}. Remove any of vllm.options that changes prompts, or set rollout.sampler=local."
        )
