"""Plays episodes, whether a sampler, a script or an environment's expert chooses their actions."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mmrl.config.schema import Config
from mmrl.envs.pools import EnvPools
from mmrl.log import log
from mmrl.models.renderer import PromptRenderer
from mmrl.rollout.background import Background
from mmrl.rollout.round import Actor, Play, Round
from mmrl.rollout.transcript import open_interface
from mmrl.types import Action, Episode, Script, Task


class Player:
    def __init__(self, renderer: PromptRenderer, envs: EnvPools, config: Config) -> None:
        self.renderer, self.envs = renderer, envs
        self.interface = open_interface(renderer, config.env, envs.actions)
        self.max_context = min(config.data.max_prompt_tokens, renderer.max_tokens - config.rollout.max_new_tokens)
        self.max_steps = config.max_steps
        self.faulted: list[str] = []  # the task of each episode that has met a fault since any was finished
        self.background: Background | None = None
        self._warned: set[str] = set()

    def play(self, groups: Sequence[Sequence[Play]], actor: Actor, quiet: bool = False) -> None:
        """Fills in each play's episode. `quiet` leaves it to the caller to report those that are lost."""
        if self.background:
            self.background.add(groups, actor, quiet)
            self.background.wait_until(lambda: all(play.is_over for group in groups for play in group))
            return
        playing = Round(self)
        try:
            playing.add(groups, actor, quiet)
            while playing.is_busy:
                playing.advance()
        finally:
            self.envs.reclaim()

    @contextmanager
    def in_background(self, most_questions: int) -> Iterator[None]:
        """Episodes that are added to `background` go on while the caller does other things."""
        self.background = Background(Round(self, most_questions), self.envs.reclaim)
        try:
            yield
        finally:
            self.background.close()
            self.background = None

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
