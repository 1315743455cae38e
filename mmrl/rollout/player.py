"""Plays episodes: an actor serves whichever environments are ready, until every episode has ended.

One member of a group is reset first. All members' first actions are then chosen at once from what it saw, so a
group shares its prompt however few workers there are. Each of the others is checked to start in that same state.
"""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field, replace
from typing import Any

from mmrl.config.schema import Config
from mmrl.envs.host import Reply
from mmrl.envs.pool import EnvFault, Lease
from mmrl.envs.worlds import Worlds
from mmrl.errors import InputError, InvalidAction, RunError
from mmrl.log import log
from mmrl.models.encoder import Encoder
from mmrl.rollout.damage import damaged_frames
from mmrl.rollout.robot_transcript import open_interface
from mmrl.rollout.transcript import Transcript
from mmrl.types import Action, Context, Ending, Episode, Given, Script, Step, Task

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
    seen: Reply = field(init=False)  # what its next action answers
    action: Action | None = None  # chosen, and not yet answered
    lease: Lease | None = None
    resets: int = 0
    started: bool = False

    @property
    def turn(self) -> int:
        return len(self.episode.steps)

    def written(self, given: Given) -> Action | str:
        try:
            return self.transcript.write(given)
        except InvalidAction as error:
            return f"the action {given!r:.100} of step {self.turn + 1} cannot be taken. {error}"


Actor = Callable[[Sequence[Play]], Sequence[Action | str]]
"""An action for each play, or why there is none."""


class Player:
    def __init__(self, encoder: Encoder, worlds: Worlds, config: Config) -> None:
        self.encoder, self.worlds = encoder, worlds
        self.interface = open_interface(encoder, config, worlds.actions)
        self.max_context = min(config.data.max_prompt_tokens, encoder.max_tokens - config.rollout.max_new_tokens)
        self.max_steps = config.max_steps
        self.faulted: list[str] = []  # the task of each episode that has met a fault since any was finished
        self._warned: set[str] = set()

    def play(self, groups: Sequence[Sequence[Play]], actor: Actor, quiet: bool = False) -> None:
        """Fills in each play's episode. `quiet` leaves it to the caller to report those that are lost."""
        try:
            _Round(self, actor, (lambda message: None) if quiet else log.warning).run(groups)
        finally:
            for pool in self.worlds.pools.values():
                pool.reclaim()

    def follow(self, tasks: Sequence[Task], scripts: Sequence[Script | None], quiet: bool = False) -> list[Episode]:
        """Episodes of given actions, or of the environment's expert where a script is None."""
        most = self.max_steps
        plays = [
            Play(Episode(task), min(len(script), most) if script else most, script=script, expert=script is None)
            for task, script in zip(tasks, scripts, strict=True)
        ]
        self.play([[play] for play in plays], lambda ready: list(map(_scripted, ready)), quiet)
        return [play.episode for play in plays]

    def warn_once(self, message: str, task: Task) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(f"{task.name}: {message}")


def _scripted(play: Play) -> Action | str:
    if (given := play.script[play.turn] if play.script else play.seen.hint) is None:
        return f"the environment's expert has no action for step {play.turn + 1}."
    return play.written(given)


class _Round:
    def __init__(self, player: Player, actor: Actor, report: Callable[[str], None]) -> None:
        self._player, self._actor, self._report = player, actor, report
        self._pools, self._config = player.worlds.pools, player.worlds.config
        self._waiting: deque[Play] = deque()  # for a lease
        self._running: dict[Future[Any], Play] = {}
        self._contexts: dict[Hashable, Context] = {}

    def run(self, groups: Sequence[Sequence[Play]]) -> None:
        for first, *others in filter(None, groups):
            first.followers = others
            self._waiting.append(first)
        in_step = self._config.deterministic and not self._config.batch  # a batch keeps step by itself
        until = ALL_COMPLETED if in_step else FIRST_COMPLETED
        ready: list[Play] = []
        while self._waiting or self._running:
            self._start_waiting()
            for pool in self._pools.values():
                pool.flush()
            done = wait(self._running, return_when=until).done
            answered = [(self._running.pop(future), future) for future in list(self._running) if future in done]
            ready += [play for play, future in answered if self._receive(play, future)]
            self._start_waiting()  # so that they reset while the actor works
            # A question's group keeps step, so that each turn reads its prompt once.
            if all(play.episode.task.env != "question" for play in self._running.values()):
                self._act(ready)
                ready = []

    def _start_waiting(self) -> None:
        full: set[str] = set()
        for _ in range(len(self._waiting)):
            play = self._waiting.popleft()
            task = play.episode.task
            if task.env not in full and (lease := self._pools[task.env].lease()):
                play.lease, play.resets = lease, play.resets + 1
                self._running[lease.call("reset", task, play.expert)] = play
            else:
                full.add(task.env)
                self._waiting.append(play)

    def _receive(self, play: Play, future: Future[Reply]) -> bool:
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

    def _was_reset(self, play: Play, reply: Reply) -> bool:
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
        return self._look(play, reply, self._player.interface.begin(task, reply.observation))

    def _stepped(self, play: Play, reply: Reply) -> bool:
        episode, action, transcript = play.episode, play.action, play.transcript
        assert action is not None
        facts = reply.invalid, reply.correction is not None, reply.move_rewards
        episode.steps.append(Step(transcript.context, action, reply.reward, play.seen.state, *facts))
        said = action.command.arguments.get("text") if action.command and action.command.name == "finish" else None
        must_say = transcript.screen and episode.task.answer is not None  # or a click's numbers could be the answer
        is_call = bool(episode.task.tools and (action.command or action.error))  # and so could a call's
        episode.response = "" if is_call else said or ("" if must_say else transcript.in_pixels(action))
        if reply.observation and reply.observation.parts:
            remembered = action if reply.correction is None else transcript.write(reply.correction)
            transcript = transcript.after(remembered, reply.observation)
            if reply.ending is None:
                return self._look(play, reply, transcript)
            if len(transcript.context.tokens) <= self._player.max_context:
                episode.last_context = transcript.context
        assert reply.ending is not None
        self._finish(play, reply.ending, reply)
        return False

    def _look(self, play: Play, reply: Reply, transcript: Transcript) -> bool:
        context, limit = transcript.context, self._player.max_context
        if len(context.tokens) > limit and (play.turn or play.episode.task.env != "question"):
            cause = f"past {limit} tokens. Raise data.max_prompt_tokens, or lower env.history or data.max_pixels."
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

    def _act(self, ready: Sequence[Play]) -> None:
        plays = []
        for play in ready:
            for follower in play.followers:
                follower.seen, follower.transcript = play.seen, play.transcript
            plays += [play, *play.followers]
            play.followers = []
        for play, action in zip(plays, self._actor(plays) if plays else [], strict=True):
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
        sent = replace(action, text=play.transcript.in_pixels(action))
        self._running[play.lease.call("step", sent, last)] = play

    def _finish(self, play: Play, ending: Ending, reply: Reply) -> None:
        play.episode.ending, play.episode.last_observation = ending, reply.observation
        self._player.faulted.clear()
        self._release(play)

    def _fail(self, play: Play, fault: EnvFault) -> None:
        faulted = self._player.faulted
        faulted += [play.episode.task.id] * (play.started or play.resets == 1)
        # One or two bad tasks do not show that the environment is broken, unless they are all that is played.
        if len(faulted) >= (8 + 2 * self._config.processes) * (1 if len(set(faulted)) > 2 else 4):
            raise RunError(f"The environment keeps failing, and no episode gets finished. The latest fault: {fault}")
        if not play.started and play.resets < RESETS:
            self._report(f"{fault} The episode of {play.episode.task.name} is started again.")
            self._release(play, fault)
            self._waiting.append(play)
        else:
            self._lose(play, str(fault), fault)

    def _lose(self, play: Play, cause: str, fault: EnvFault | None = None) -> None:
        lost = [play, *play.followers]
        for member in lost:
            member.episode.lose(cause)
        left_out = "The episode is" if len(lost) == 1 else f"Its {len(lost)} episodes are"
        self._report(f"{play.episode.task.name}: {cause} {left_out} left out.")
        self._release(play, fault)

    def _release(self, play: Play, fault: EnvFault | None = None) -> None:
        lease, play.lease = play.lease, None
        if lease:
            self._pools[play.episode.task.env].release(lease, fault)
