"""Has the policy play groups of episodes, and scores them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from mmrl.models.memory import Phase
from mmrl.models.renderer import PromptRenderer
from mmrl.ranks import Ranks
from mmrl.rewards.scoring import Scorer
from mmrl.rollout.damage import DamagedImages
from mmrl.rollout.exchange import Exchange
from mmrl.rollout.player import Player
from mmrl.rollout.round import Play
from mmrl.rollout.sampler import Request, Sampler
from mmrl.seeds import derive_seed
from mmrl.types import Action, Episode, Group, Task, Text

Each = int | Sequence[int]  # one number for all tasks, or one for each


@dataclass(frozen=True)
class Driver:
    player: Player
    sampler: Sampler
    scorer: Scorer
    ranks: Ranks
    damaged: DamagedImages = field(default_factory=DamagedImages)

    def __post_init__(self) -> None:
        self.scorer.let_ask(lambda tasks: [group.episodes[0] for group in self.play_unscored(tasks, 1, None)])

    @property
    def renderer(self) -> PromptRenderer:
        return self.player.renderer

    def damage(self, task: Task) -> str | None:
        return self.damaged.find(task, self.renderer.clips)

    def among_ranks(self, tasks: Sequence[Task], play: Callable[[list[int]], list[Group]]) -> list[Group]:
        """A group for each task. Each rank is given the places of some to `play`, with the present weights."""
        self.sampler.refresh()
        places = self.ranks.own(range(len(tasks)))
        shares = self.ranks.each(lambda: play(places) if places else [], held_by(tasks))
        return [shares[place % self.ranks.count][place // self.ranks.count] for place in range(len(tasks))]

    def play(
        self, tasks: Sequence[Task], size: Each, seed: int | None, progress: float | None = None, limit: Each = ()
    ) -> list[Group]:
        """A scored group of `size` episodes for each task, of at most `limit` steps or else the recipe's most.

        Without a seed, the policy acts greedily.
        """

        def play(places: list[int]) -> list[Group]:
            return self.score(self.play_unscored(tasks, size, seed, limit, places), progress)

        return self.among_ranks(tasks, play)

    def score(self, groups: list[Group], progress: float | None = None) -> list[Group]:
        self.scorer.score([episode for group in groups for episode in group.episodes], progress)
        return groups

    def play_unscored(
        self,
        tasks: Sequence[Task],
        size: Each,
        seed: int | None,
        limit: Each = (),
        places: Sequence[int] = (),
        exchange: Exchange | None = None,
        phase: Phase = "rollout",
    ) -> list[Group]:
        """On this rank alone. Given `places`, only those tasks. With an `exchange`, the policy sees others' media."""
        sizes, limits = (
            [value] * len(tasks) if isinstance(value, int) else value
            for value in (size, limit or self.player.max_steps)
        )
        begun = [self.begin(tasks[n], sizes[n], limits[n], seed, n) for n in places or range(len(tasks))]
        self.player.play([plays for _, plays in begun], partial(self.act, exchange=exchange, phase=phase))
        return [group for group, _ in begun]

    def begin(self, task: Task, size: int, limit: int, seed: int | None, place: int) -> tuple[Group, list[Play]]:
        """`place` tells apart two draws of one task in the same step."""
        group = Group(task, [Episode(task) for _ in range(size)])
        if damage := self.damage(task):
            for episode in group.episodes:
                episode.lose(damage, unplayed=True)
        seeds = (None if seed is None else derive_seed(seed, place, task.id, n) for n in range(size))
        return group, [Play(episode, limit, own) for episode, own in zip(group.scored, seeds, strict=False)]

    def act(self, plays: Sequence[Play], exchange: Exchange | None = None, phase: Phase = "rollout") -> list[Action]:
        contexts = [play.transcript.context for play in plays]
        if exchange:
            shown = {
                own: exchange.context(own, p.episode.task.id, p.turn) for own, p in zip(contexts, plays, strict=True)
            }
            contexts = [shown[own] for own in contexts]
        seeds = (None if play.seed is None else derive_seed(play.seed, play.turn) for play in plays)
        return self.sampler.sample([Request(own, seed, phase) for own, seed in zip(contexts, seeds, strict=True)])


def held_by(tasks: Sequence[Task]) -> list[object]:
    """What every rank has of them, and so need not be sent. Parts compare by identity, which is then kept."""
    turns = [turn for task in tasks for turn in (*task.turns, *(step.observation for step in task.recording))]
    return [*tasks, *(part for turn in turns for part in turn.parts if not isinstance(part, Text))]
