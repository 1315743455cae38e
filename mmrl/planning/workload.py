"""What one rank runs in a step: how long its sequences are, how many, and in what batches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from mmrl.config.schema import Config
from mmrl.config.stages import all_settings
from mmrl.config.tasks import Limits
from mmrl.config.video import MOST_FRAMES
from mmrl.models.tower_passes import VALUES_ON_A_CPU, VALUES_ON_A_GPU
from mmrl.planning.shape import Shape
from mmrl.types import Context

ROBOT_VALUES = 8  # of a usual move
_USUAL_CAMERAS = 2
_INSTRUCTION_TOKENS = 200  # of a robot's prompt. π0.5 writes the robot's state out, in up to so many
_TURN_TOKENS = 100  # of an observation's text and the template around it


@dataclass(frozen=True)
class Lengths:
    """The longest that a run's inputs get, in tokens."""

    prompt: int  # a whole context, with its images and earlier turns
    images: int  # the image tokens among those
    image: int  # those of the largest image, or pair of frames
    turns: int  # of an episode

    @classmethod
    def allowed(cls, config: Config, shape: Shape) -> Self:
        """The longest that the recipe allows, for a plan with no data to measure."""
        limits = Limits.of(all_settings(config))
        robot, image, limit = config.robot, shape.images.tokens, limits.max_prompt_tokens
        # Only the rows tell that they are recorded episodes, but an advantage for each step implies it.
        has_turns = limits.has_turns or robot.head or config.algorithm.provides("step_advantages")
        turns = limits.max_steps if has_turns else 1
        if robot.head:
            images = image * (_USUAL_CAMERAS if robot.cameras is None else len(robot.cameras))
            return cls(min(limit, images + _INSTRUCTION_TOKENS), images, image, turns)
        return cls(limit, limit if image else 0, min(image, limit), turns)

    @classmethod
    def of(cls, contexts: Sequence[Context], turns: int = 1) -> Self:
        """The lengths measured on real contexts."""
        slots = [[len(media.slots) for media in context.media] for context in contexts]
        longest = max(len(context.tokens) for context in contexts)
        return cls(longest, max(map(sum, slots)), max(max(own, default=0) for own in slots), turns)

    def grown(self, config: Config, shape: Shape) -> Self:
        """The lengths at an episode's last turn, if these are those of its first. A robot sees no earlier turn."""
        if self.turns == 1 or not config.writes_text:
            return self
        limits = Limits.of(settings := all_settings(config))
        image = each_turn = self.image
        if any("frames" in own.tools.names for own in settings):
            image = max(image, shape.images.tokens) if config.video.zoom_pixels else image
            each_turn = max(image, min(config.video.max_tokens, MOST_FRAMES * image))
        limit, images = limits.max_prompt_tokens, min(limits.kept_turns, self.turns - 1) * each_turn
        text = (self.turns - 1) * (limits.max_new_tokens + _TURN_TOKENS)
        prompt = max(self.prompt, min(limit, self.prompt + images + text))
        return replace(self, prompt=prompt, images=min(prompt, self.images + images), image=min(image, prompt))


@dataclass(frozen=True)
class Batches:
    """The batch sizes of sampling and of training, which change memory and no result."""

    rows: int  # rollout.batch_size
    tokens: int  # train.micro_batch_tokens


@dataclass(frozen=True)
class Pass:
    """The fullest forward pass of an update."""

    tokens: int
    prompts: int
    answers: int
    is_alone: bool  # it is the update's only one, so no gradient exists before its backward pass


class Workload:
    """The work of one stage of a recipe on one of its ranks."""

    def __init__(
        self, config: Config, shape: Shape, lengths: Lengths, ranks: int, tested: Limits | None = None
    ) -> None:
        """With the limits that are `tested`, it is an evaluation: each row has a prompt of its own, and is greedy."""
        self.config, self.shape, self.lengths, self.ranks = config, shape, lengths, ranks
        self.is_evaluation = is_evaluation = tested is not None
        self._limits = tested or config.limits
        self.on_gpu = config.model.device != "cpu"
        self.value_bytes: int = shape.dtype.itemsize  # of frozen weights, caches and matrix products
        self.backend = config.train.backend if ranks > 1 else "ddp"
        self.shards_weights = self.backend in ("fsdp2", "zero3")

        self.groups = math.ceil(config.rollout.prompts_per_step / ranks)
        self.members = config.rollout.group_size if config.algorithm.samples else 1  # a demonstration is alone
        # The rollouts that share one prompt. After an episode's first turn, each has its own.
        self.sharers = self.members if lengths.turns == 1 and not is_evaluation else 1
        # The most requests that can wait for the sampler. A live environment has one for each of its workers.
        requests = max(1, config.eval.limit) if is_evaluation else self.groups * self.members
        self.requests = min(requests, self._limits.live_episodes or requests)

        self.response = self._limits.max_new_tokens if config.writes_text else 0
        self.action_tokens = config.robot.chunk * ROBOT_VALUES * config.robot.has_tokens
        self.sequence = lengths.prompt + self.response + self.action_tokens
        # The training tokens of a prompt and its answers, which a smaller pass could only split by repeating it.
        self.group_tokens = (
            lengths.prompt + self.action_tokens + self.response * (self.sharers if shape.is_shared else 1)
        )
        # A paused response goes on from a prompt of its own, which ends with its tokens so far.
        self._can_pause = bool(config.rollout.staleness and config.writes_text) and not is_evaluation
        self.cached_prompt = self.sequence if self._can_pause else lengths.prompt

    def prompts(self, rows: int) -> int:
        """The distinct prompts in a batch of so many responses."""
        return rows if self._can_pause else math.ceil(rows / self.sharers)

    def cached_tokens(self, rows: int) -> int:
        """The tokens that the sampler's budget counts for a batch of so many rows."""
        prompts = self.prompts(rows) if self.shape.is_shared else rows
        return prompts * self.cached_prompt + rows * self._limits.max_new_tokens

    def tower_tokens(self, waiting: int) -> int:
        """The most image tokens that go through the tower at once, out of so many that a pass needs."""
        images, values = self.shape.images, VALUES_ON_A_GPU if self.on_gpu else VALUES_ON_A_CPU
        together = values // (images.patches * images.patch_values) if self.shape.batches_images else 0
        return max(self.lengths.image, min(waiting, together))

    def largest_pass(self, budget: int) -> Pass:
        """The fullest pass within the budget. A longer sample goes alone, and a preference's two sides together."""
        is_pair = self.config.algorithm.provides("pairs")
        least = self.sequence + is_pair * (self.response if self.shape.is_shared else self.sequence)
        samples = math.ceil(self.groups / self.config.updates[0]) * self.members * self.lengths.turns
        together = self.sharers if self.shape.is_shared else 1
        total = math.ceil(samples / together) * self.group_tokens
        tokens = max(least, min(budget, total))
        prompts = math.ceil(tokens / self.group_tokens)
        answers = max(1, min(prompts * together, (tokens - self.lengths.prompt) // max(1, self.response)))
        return Pass(tokens, prompts, answers, is_alone=total <= budget)
