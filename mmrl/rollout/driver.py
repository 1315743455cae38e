"""Has the policy play groups of episodes, and scores them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from mmrl.models.encoder import Encoder
from mmrl.rewards.scoring import Scorer
from mmrl.rollout.damage import DamagedImages
from mmrl.rollout.player import Play, Player
from mmrl.rollout.sampler import Request, Sampler
from mmrl.seeds import derive_seed
from mmrl.types import Action, Episode, Group, Task

Each = int | Sequence[int]  # one number for all tasks, or one for each


@dataclass(frozen=True)
class Driver:
    player: Player
    sampler: Sampler
    scorer: Scorer
    damaged: DamagedImages = field(default_factory=DamagedImages)

    def __post_init__(self) -> None:
        self.scorer.let_ask(lambda tasks: [group.episodes[0] for group in self.play_unscored(tasks, 1, None)])

    @property
    def encoder(self) -> Encoder:
        return self.player.encoder

    def damage(self, task: Task) -> str | None:
        return self.damaged.find(task, self.encoder.clips)

    def play(
        self, tasks: Sequence[Task], size: Each, seed: int | None, progress: float | None = None, limit: Each = ()
    ) -> list[Group]:
        """A scored group of `size` episodes for each task, of at most `limit` steps or else the recipe's most.

        Without a seed, the policy acts greedily.
        """
        groups = self.play_unscored(tasks, size, seed, limit)
        self.scorer.score([episode for group in groups for episode in group.episodes], progress)
        return groups

    def play_unscored(self, tasks: Sequence[Task], size: Each, seed: int | None, limit: Each = ()) -> list[Group]:
        sizes, limits = (
            [value] * len(tasks) if isinstance(value, int) else value
            for value in (size, limit or self.player.max_steps)
        )
        groups = [Group(task, [Episode(task) for _ in range(n)]) for task, n in zip(tasks, sizes, strict=True)]
        plays = []
        for slot, (group, steps) in enumerate(zip(groups, limits, strict=True)):
            if damage := self.damage(group.task):
                for episode in group.episodes:
                    episode.lose(damage)
            # The slot tells apart two draws of one task in the same step.
            seeds = (None if seed is None else derive_seed(seed, slot, group.task.id, n) for n in range(sizes[slot]))
            plays.append([Play(episode, steps, own) for episode, own in zip(group.scored, seeds, strict=False)])
        self.player.play(plays, self._sample)
        return groups

    def _sample(self, plays: Sequence[Play]) -> list[Action]:
        seeds = (None if play.seed is None else derive_seed(play.seed, play.turn) for play in plays)
        return self.sampler.sample([Request(p.transcript.context, seed) for p, seed in zip(plays, seeds, strict=True)])
