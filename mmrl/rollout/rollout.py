"""One episode in progress: what the policy has seen so far, and how the environment's results change that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mmrl.envs.wrapper import Answered, StepResult
from mmrl.errors import InvalidAction
from mmrl.models.renderer import TooLong
from mmrl.models.request import EpisodeKey
from mmrl.rollout.damage import damaged_frames
from mmrl.rollout.transcript import Interface, Transcript
from mmrl.types import Action, Context, Ending, Episode, Given, Script, Step, Task

SOLVED_AT_RESET = "it already succeeds at reset, so any action would be rewarded. Correct its set-up or success check."


class Unusable(Exception):
    """An observation that the policy cannot be shown. Its episode is left out."""


@dataclass(eq=False)
class Rollout:
    """Builds an `Episode` from an environment's results. A `Scheduler` carries its actions to the environment."""

    episode: Episode
    interface: Interface
    max_steps: int
    max_context: int  # in tokens
    warn: Callable[[str, Task], None]
    seed: int | None = None  # None decodes greedily
    script: Script | None = None  # given actions, in place of a policy's
    given: Sequence[Action] = ()  # its first actions, from which the policy goes on. The last may be `paused`
    expert: bool = False  # ask the environment for its expert's actions
    with_final: bool = False  # ask it how things look once the episode has ended
    is_labelled: bool = False  # keep the expert's actions in the episode, whoever acts
    place: int = 0  # in the queues for workers and for actions: the lowest goes first
    transcript: Transcript = field(init=False)
    seen: StepResult = field(init=False)  # what its next action answers
    action: Action | None = None  # chosen, and not yet answered
    paused: Action | None = None  # the beginning of its next action
    first_version: int | None = None  # the policy's, at its oldest token
    started: bool = False  # its environment has been reset
    is_over: bool = False
    answered: Answered | None = None  # how it ended, if its environment left the score to the rewards
    key: EpisodeKey | None = field(default_factory=EpisodeKey)  # dropped at the end, and with it the KV cache

    @property
    def task(self) -> Task:
        return self.episode.task

    @property
    def turn(self) -> int:
        return len(self.episode.steps)

    def start(self, result: StepResult) -> None:
        """Takes in the first observation."""
        if result.observation is None:
            raise Unusable(SOLVED_AT_RESET)
        try:
            transcript = self.interface.begin(self.task, result.observation)
        except TooLong as error:
            raise Unusable(str(error)) from None
        self._observe(result, transcript)

    def pause(self, action: Action) -> None:
        """Keeps an unfinished response, from which its next request goes on."""
        if action.tokens:
            self.paused = action
            self._note_version(action)

    def choose(self, action: Action) -> None:
        """Reads the policy's action as a command, a tool call or plain text."""
        self.paused = None
        self._note_version(action)
        action = self.transcript.read(action)
        if action.is_call and action.command and (self._is_last_step or self._calls_left <= 0):
            action = replace(action, command=None, error="No calls are left.")
        self.action = action

    @property
    def ends_with_action(self) -> bool:
        """Whether a limit cuts the episode off, if it would otherwise go on after the chosen action."""
        if self._is_last_step or not self.task.tools or (self.action and self.action.is_call):
            return self._is_last_step
        return self.turn + 1 - len(self.episode.calls) >= self.task.settings.env.max_steps

    def record(self, result: StepResult) -> None:
        """Records the chosen action with its result, and takes in the next observation or ends the episode."""
        episode, action, transcript = self.episode, self.action, self.transcript
        assert action is not None
        if self.is_labelled:
            self._label(self.seen.expert_action if result.expert_moves is None else result.expert_moves)
        if action.by_expert and action.controls is not None and (taken := result.expert_moves) is not None:
            action = transcript.write(np.concatenate([taken, action.controls[len(taken) :]]))
        step = Step(
            transcript.context,
            action,
            reward=result.reward,
            state=self.seen.state,
            invalid=result.invalid,
            corrected=result.correction is not None,
            move_rewards=result.move_rewards,
        )
        episode.steps.append(step)
        if self.with_final:
            episode.views.append(after.images if (after := result.final_view or result.observation) else ())
        self.answered = result.answered
        answer = result.answered.response if result.answered else None
        episode.response = transcript.response(action) if answer is None else answer
        if result.observation and result.observation.parts:
            remembered = action if result.correction is None else transcript.write(result.correction)
            try:
                transcript = transcript.after(remembered, result.observation)
            except TooLong:
                cause = "episodes are cut off at an observation that is too long for the model. Shorten it."
                self.warn(cause, self.task)
                return self._finish(result.ending or Ending.CUT_OFF, result)
            if result.ending is None:  # a tool's result leaves the environment's expert where it was
                result = replace(result, expert_action=self.seen.expert_action) if action.is_call else result
                return self._observe(result, transcript)
            if len(transcript.context.tokens) <= self.max_context:
                episode.last_context = transcript.context
        assert result.ending is not None
        return self._finish(result.ending, result)

    def lose(self, cause: str) -> None:
        self.episode.lose(cause, before_acting=not (self.started and (self.action or self.turn)))
        self.is_over, self.key = True, None

    def written(self, given: Given) -> Action | str:
        """The action of a policy that does what is given, or else why there is none."""
        try:
            return self.transcript.write(given)
        except InvalidAction as error:
            return f"the action {given!r:.100} of step {self.turn + 1} cannot be taken. {error}"

    @property
    def _is_last_step(self) -> bool:
        return self.turn + 1 >= self.max_steps

    @property
    def _calls_left(self) -> int:
        return self.task.settings.tools.max_calls - len(self.episode.calls)

    def _label(self, advice: "Given | None") -> None:
        if isinstance(label := None if advice is None else self.written(advice), Action):
            self.episode.expert_steps.append(Step(self.transcript.context, label))
        elif label:
            self.warn(f"the expert is not imitated where its action is invalid: {label}", self.task)

    def _note_version(self, action: Action) -> None:
        if self.first_version is None:
            self.first_version = action.version

    def _observe(self, result: StepResult, transcript: Transcript) -> None:
        context = transcript.context
        if self.turn or self.task.has_env:  # a task's own prompt has been screened
            if len(context.tokens) > self.max_context:
                remedy = f"Raise {self.task.settings.key('max_prompt_tokens')}, or start a run with less env.history."
                if not self.turn:
                    raise Unusable(f"its first observation is past {self.max_context} tokens. {remedy}")
                cause = f"episodes are cut off as their context grows past {self.max_context} tokens."
                self.warn(f"{cause} {remedy}", self.task)
                return self._finish(Ending.CUT_OFF, result)
            if fault := damaged_frames(context):
                raise Unusable(fault)
        self.seen, self.transcript = result, transcript
        return None

    def _finish(self, ending: Ending, result: StepResult) -> None:
        self.episode.ending, self.episode.last_observation = ending, result.observation
        self.episode.final_view = result.final_view
        self.is_over, self.key = True, None


Actor = Callable[[Sequence[Rollout]], Sequence[Action | str]]
"""Gives each rollout its next action, or the reason why there is none."""
Shown = Callable[[Rollout], Context]
"""Gives the context that the sampler sees in place of a rollout's own, which its steps keep."""
