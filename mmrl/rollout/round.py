"""Episodes in progress: each actor serves whichever environments are ready.

One member of a group is reset first. All members' first actions are then chosen at once from what it saw, so a
group shares its prompt however few workers there are. Each of the others is checked to start in that same state.
"""

import math
from collections.abc import Callable, Hashable, MutableMapping, Sequence
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from mmrl.envs.pool import Displaced, EnvFault, Lease
from mmrl.envs.wrapper import StepResult
from mmrl.errors import InputError, InvalidAction, MendableError
from mmrl.log import log
from mmrl.models.renderer import TooLong
from mmrl.rollout.damage import damaged_frames
from mmrl.rollout.transcript import Transcript
from mmrl.types import Action, Context, Ending, Episode, Given, Script, Step

if TYPE_CHECKING:
    from mmrl.rollout.player import Player

RESETS = 3  # tries, since nothing is lost while no action has been taken
SOLVED_AT_RESET = "it already succeeds at reset, so any action would be paid. Correct its set-up or its success check."
UNEQUAL_STARTS = "Make reset depend on the task and its seed alone, and keep clocks off the screen."


@dataclass(eq=False)
class Play:
    """An episode in progress."""

    episode: Episode
    limit: int
    seed: int | None = None
    script: Script | None = None
    expert: bool = False  # follow the environment's
    followers: list["Play"] = field(default_factory=list)  # the rest of its group, until it has been reset
    transcript: Transcript = field(init=False)
    seen: StepResult = field(init=False)  # what its next action answers
    action: Action | None = None  # chosen, and not yet answered
    lease: Lease | None = None
    resets: int = 0
    started: bool = False
    place: int = 0  # in the queues for workers and for its actor: the lowest goes first
    actor: "Actor" = field(init=False)
    quiet: bool = False  # it is left to the caller to report it, if it is lost
    is_over: bool = False

    @property
    def turn(self) -> int:
        return len(self.episode.steps)

    def report(self, message: str) -> None:
        if not self.quiet:
            log.warning(message)

    def written(self, given: Given) -> Action | str:
        try:
            return self.transcript.write(given)
        except InvalidAction as error:
            return f"the action {given!r:.100} of step {self.turn + 1} cannot be taken. {error}"


Actor = Callable[[Sequence[Play]], Sequence[Action | str]]
"""An action for each play, or why there is none."""


class Round:
    def __init__(self, player: "Player", most_questions: float = math.inf) -> None:
        """With `most_questions` to an actor's call, the first groups are done before the last are begun."""
        self._player, self._most_questions = player, most_questions
        self._pools, self._config = player.envs.pools, player.envs.config
        self._waiting: list[Play] = []  # for a lease
        self._running: dict[Future[Any], Play] = {}
        self._ready: list[Play] = []  # for an action
        self._contexts: MutableMapping[Hashable, Context] = WeakValueDictionary()

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._running or self._ready)

    def add(self, groups: Sequence[Sequence[Play]], actor: Actor, quiet: bool) -> None:
        for first, *others in filter(None, groups):
            for play in (first, *others):
                play.actor, play.quiet = actor, quiet
            first.followers = others
            self._waiting.append(first)

    def advance(self, *alarms: Future[Any]) -> None:
        """Wait for an environment, or for one of the `alarms`, and choose the actions that are due."""
        in_step = self._config.deterministic and not self._config.batch  # a batch keeps step by itself
        self._start_waiting()
        for pool in self._pools.values():
            pool.flush()
        patience = 0 if self._ready else None
        done = wait([*self._running, *alarms], patience, ALL_COMPLETED if in_step else FIRST_COMPLETED).done
        answered = [(self._running.pop(future), future) for future in list(self._running) if future in done]
        self._ready += [play for play, future in answered if self._receive(play, future)]
        self._start_waiting()  # so that they reset while the actor works
        # A question's group keeps step, so that each turn reads its prompt once.
        if all(play.episode.task.env != "question" for play in self._running.values()):
            for actor, plays in groupby(self._take_ready(), key=lambda play: play.actor):
                self._act(actor, list(plays))

    def _start_waiting(self) -> None:
        full: set[str] = set()
        waiting, self._waiting = sorted(self._waiting, key=lambda play: play.place), []
        for play in waiting:
            task = play.episode.task
            if task.env not in full and (lease := self._pools[task.env].lease()):
                play.lease, play.resets = lease, play.resets + 1
                self._running[lease.call("reset", task, play.expert)] = play
            else:
                full.add(task.env)
                self._waiting.append(play)

    def _take_ready(self) -> list[Play]:
        ready, self._ready = sorted(self._ready, key=lambda play: play.place), []
        taken: list[Play] = []
        questions = 0
        for _, plays in groupby(ready, key=lambda play: play.place):
            own = list(plays)
            (taken if questions < self._most_questions else self._ready).extend(own)
            questions += sum(1 + len(play.followers) for play in own if play.episode.task.env == "question")
        return taken

    def _receive(self, play: Play, future: Future[StepResult]) -> bool:
        """Whether the play now needs an action."""
        try:
            reply = future.result()
        except EnvFault as fault:
            self._fail(play, fault)
            return False
        try:
            return self._stepped(play, reply) if play.started else self._was_reset(play, reply)
        except (InputError, InvalidAction) as error:
            raise InputError(f"{play.episode.task.name}: {error}") from error

    def _was_reset(self, play: Play, reply: StepResult) -> bool:
        task, play.started = play.episode.task, True
        if reply.observation is None:
            self._lose(play, SOLVED_AT_RESET)
            return False
        if play.action and reply.state == play.seen.state:
            self._send(play, play.action)
            return False
        if play.action:  # it was chosen for another picture, so it is chosen again
            cause = "the members of its group start in different states, so their rewards compare badly."
            self._player.warn_once(f"{cause} {UNEQUAL_STARTS}", task)
        try:
            transcript = self._player.interface.begin(task, reply.observation)
        except TooLong as error:
            self._lose(play, str(error))
            return False
        return self._look(play, reply, transcript)

    def _stepped(self, play: Play, reply: StepResult) -> bool:
        episode, action, transcript = play.episode, play.action, play.transcript
        assert action is not None
        step = Step(
            transcript.context,
            action,
            reward=reply.reward,
            state=play.seen.state,
            invalid=reply.invalid,
            corrected=reply.correction is not None,
            move_rewards=reply.move_rewards,
        )
        episode.steps.append(step)
        said = action.command.arguments.get("text") if action.command and action.command.name == "finish" else None
        must_say = transcript.screen and episode.task.answer is not None  # or a click's numbers could be the answer
        is_call = bool(episode.task.tools and (action.command or action.error))  # and so could a call's
        episode.response = "" if is_call else said or ("" if must_say else transcript.in_pixels(action))
        if reply.observation and reply.observation.parts:
            remembered = action if reply.correction is None else transcript.write(reply.correction)
            try:
                transcript = transcript.after(remembered, reply.observation)
            except TooLong:
                cause = "episodes are cut off at an observation that is too long for the model. Shorten it."
                self._player.warn_once(cause, episode.task)
                self._finish(play, reply.ending or Ending.CUT_OFF, reply)
                return False
            if reply.ending is None:
                return self._look(play, reply, transcript)
            if len(transcript.context.tokens) <= self._player.max_context:
                episode.last_context = transcript.context
        assert reply.ending is not None
        self._finish(play, reply.ending, reply)
        return False

    def _look(self, play: Play, reply: StepResult, transcript: Transcript) -> bool:
        context, limit = transcript.context, self._player.max_context
        if len(context.tokens) > limit and (play.turn or play.episode.task.env != "question"):
            cause = f"past {limit} tokens. Raise data.max_prompt_tokens, or start a run with less env.history."
            if play.turn:
                self._player.warn_once(f"episodes are cut off as their context grows {cause}", play.episode.task)
                self._finish(play, Ending.CUT_OFF, reply)
            else:
                self._lose(play, f"its first observation is {cause}")
            return False
        if (play.turn or play.episode.task.has_env) and (fault := damaged_frames(context)):
            self._lose(play, fault)
            return False
        shared = self._contexts.setdefault((play.episode.task, context.key), context)  # and so is its computation
        play.seen, play.transcript = reply, replace(transcript, context=shared)
        return True

    def _act(self, actor: Actor, ready: Sequence[Play]) -> None:
        plays = []
        for play in ready:
            for follower in play.followers:
                follower.seen, follower.transcript = play.seen, play.transcript
            plays += [play, *play.followers]
            play.followers = []
        for play, action in zip(plays, actor(plays), strict=True):
            if isinstance(action, str):
                self._lose(play, action)
            elif play.started:
                self._send(play, play.transcript.read(action))
            else:
                play.action = play.transcript.read(action)
                self._waiting.append(play)

    def _send(self, play: Play, action: Action) -> None:
        assert play.lease is not None
        last = play.turn + 1 >= play.limit
        if last and action.command and play.episode.task.tools:
            action = replace(action, command=None, error="No calls are left.")
        play.action = action
        self._running[play.lease.call("step", play.transcript.for_env(action), last)] = play

    def _finish(self, play: Play, ending: Ending, reply: StepResult) -> None:
        play.episode.ending, play.episode.last_observation = ending, reply.observation
        self._player.faulted.clear()
        self._release(play)
        play.is_over = True

    def _fail(self, play: Play, fault: EnvFault) -> None:
        faulted = self._player.faulted
        if not isinstance(fault, Displaced):
            faulted += [play.episode.task.id] * (play.started or play.resets == 1)
        elif not play.started:
            play.resets -= 1  # or the idle workers of one lost node could use up all its tries
        # One or two bad tasks do not show that the environment is broken, unless they are all that is played.
        if len(faulted) >= (8 + 2 * self._config.processes) * (1 if len(set(faulted)) > 2 else 4):
            raise MendableError(
                f"The environment keeps failing, and no episode gets finished. The latest fault: {fault}\n"
                "Mend it or its options, or raise env.timeout if it is slow. The same command then goes on.",
                "env.name",
                "env.options",
            )
        if not play.started and play.resets < RESETS:
            play.report(f"{fault} The episode of {play.episode.task.name} is started again.")
            self._release(play, fault)
            self._waiting.append(play)
        else:
            self._lose(play, str(fault), fault)

    def _lose(self, play: Play, cause: str, fault: EnvFault | None = None) -> None:
        lost = [play, *play.followers]
        left_out = "The episode is" if len(lost) == 1 else f"Its {len(lost)} episodes are"
        play.report(f"{play.episode.task.name}: {cause} {left_out} left out.")
        self._release(play, fault)
        for member in lost:
            member.episode.lose(cause, unplayed=not (member.started and (member.action or member.turn)))
            member.is_over = True

    def _release(self, play: Play, fault: EnvFault | None = None) -> None:
        lease, play.lease = play.lease, None
        if lease:
            self._pools[play.episode.task.env].release(lease, fault)
