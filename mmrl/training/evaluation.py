"""Scores a policy on held-out tasks, and saves every prediction."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from pathlib import Path
from statistics import fmean
from typing import Any

from mmrl.config.schema import Config
from mmrl.config.stages import acting_conflicts
from mmrl.data.loading import Splits
from mmrl.envs.pools import EnvPools
from mmrl.errors import InputError, MendableError
from mmrl.log import duration, log
from mmrl.modalities import timed
from mmrl.models.memory import explaining_out_of_memory
from mmrl.models.path_choice import choose_path
from mmrl.models.policy import Policy
from mmrl.planning.fitting import fit_evaluation
from mmrl.ranks import Ranks
from mmrl.rewards.scoring import Scorers
from mmrl.robots.embodiment import Embodiment
from mmrl.robots.resolving import resolve_embodiment
from mmrl.rollout.damage import DamagedImages
from mmrl.rollout.exchange import Exchange, saw_media
from mmrl.rollout.runner import RolloutRunner
from mmrl.rollout.samplers import check_sampler, open_sampler
from mmrl.runs import files
from mmrl.runs.changes import EXAMPLES, Prediction, by_kind, paired
from mmrl.runs.folder import PICTURES, PREDICTIONS, RESULT, RunFolder
from mmrl.runs.pictures import album_of
from mmrl.runs.records import describe_episode, describe_task
from mmrl.runs.statistics import estimate, pass_at_k
from mmrl.runs.summary import by_source, constant_baseline, exchanged_baseline
from mmrl.runs.videos import save_video
from mmrl.seeds import derive_seed
from mmrl.training.baseline import blind_predictions
from mmrl.training.evaluation_cache import EvaluationCache, open_cache
from mmrl.training.metrics import episode_metrics, mean_scores
from mmrl.training.preflight.screening import screen
from mmrl.training.preflight.success import check_success
from mmrl.training.scores import content_score, counted_scores
from mmrl.training.voting import by_agreement
from mmrl.types import Ending, Episode, Group, Image, Task

_FIRST_ROWS = 32  # the responses before an evaluation's first line of progress


@dataclass(frozen=True)
class Evaluator:
    """Scores held-out tasks by the first reward, on the greedy or voted response. pass@k samples as in training."""

    runner: RolloutRunner
    config: Config
    train: Sequence[Task] = ()  # to mark the tasks that share a unit with them
    cache: EvaluationCache | None = None

    def validate(self, tasks: Sequence[Task], home: RunFolder, out: Path) -> dict[str, Any]:
        """Scores tasks that get no verdict, such as those for validation. `out` lies in `home`."""
        episodes = self._answers(tasks)
        predictions = self._predictions(episodes)
        result = self._result(episodes, predictions)
        self.runner.ranks.first(lambda: _save(home, out, result, predictions))
        return result

    def test(
        self, tasks: Sequence[Task], home: RunFolder, out: Path, exchanging: bool, before: Sequence[Prediction] = ()
    ) -> dict[str, Any]:
        """Scores the test tasks, and if `exchanging`, again with the media exchanged among them.

        Pictures are kept of the tasks that changed most from the predictions `before`.
        """
        episodes, k = self._answers(tasks), self.config.eval.pass_k
        predictions = self._predictions(episodes)
        sampled = self._among_ranks(tasks, partial(self._sample, size=k, is_sampled=True)) if k else []
        trained = {task.unit for task in self.train}
        for line, (row, episode) in enumerate(zip(predictions, episodes, strict=True)):
            row["content_score"] = content_score(self.runner.scorers[episode.task], episode)
            row["samples"] = list(map(describe_episode, sampled[line].episodes)) if sampled else []
            row |= {"trained_on": True} if episode.task.unit in trained else {}
        result = self._result(episodes, predictions)
        if exchanging:
            self._add_exchanged(tasks, episodes, predictions)
            result["exchanged"] = exchanged_baseline(predictions)
        result["pass_at_k"] = _pass_rates(sampled, k)
        videos = self.config.eval.save_videos
        self.runner.ranks.first(lambda: _save(home, out, result, predictions, episodes, videos, before))
        return result

    def _answers(self, tasks: Sequence[Task], exchange: Exchange | None = None) -> list[Episode]:
        votes = self.config.eval.votes
        run = partial(self._sample, size=votes, is_sampled=votes > 1, exchange=exchange)
        groups = self._among_ranks(tasks, partial(by_agreement, run=run, runner=self.runner) if votes > 1 else run)
        return [group.episodes[0] for group in groups]

    def _predictions(self, episodes: Sequence[Episode]) -> list[dict[str, Any]]:
        scores = counted_scores(self.runner.scorers, episodes)
        return [
            {**describe_task(episode.task), "score": score, **describe_episode(episode)}
            for episode, score in zip(episodes, scores, strict=True)
        ]

    def _result(self, episodes: Sequence[Episode], predictions: Sequence[Prediction]) -> dict[str, Any]:
        if not (kept := [episode for episode in episodes if episode.ending is not Ending.LOST]):
            fault = f"Every evaluation episode was lost. The first: {episodes[0].fault}"
            raise MendableError(fault, "env.name", "env.options")
        if all(episode.score is None for episode in kept):
            main = self.runner.scorers[kept[0].task].main
            raise MendableError(f"The reward {main} scored none of the {len(episodes)} evaluation tasks.", "rewards")
        has_frames = any(timed(episode.task.media) for episode in kept)
        return {
            **(estimate(predictions) or {}),
            "by_source": {name: own for name, rows in by_source(predictions).items() if (own := estimate(rows))},
            "rewards": mean_scores(kept),
            "unparsable": fmean(episode.unparsable for episode in kept),
            "cut_off": fmean(episode.cut_off for episode in kept),
            **episode_metrics(kept),
            **({"frames": fmean(len(episode.frame_times) for episode in kept)} if has_frames else {}),
        }

    def _add_exchanged(
        self, tasks: Sequence[Task], episodes: Sequence[Episode], predictions: Sequence[dict[str, Any]]
    ) -> None:
        """Adds scores with exchanged media. A task with no donor keeps its own, and so shows no use of them."""
        exchange = Exchange(episodes)
        if asked := [task for task in tasks if task.id in exchange.donors]:
            log.info("Evaluating with the media exchanged among tasks.")
        others = self._answers(asked, exchange) if asked else []
        scored = zip(others, counted_scores(self.runner.scorers, others), strict=True)
        blind = {other.task.id: (score, other.response) for other, score in scored if score is not None}
        for row, episode in zip(predictions, episodes, strict=True):
            if row["score"] is not None and (saw_media(episode) or episode.task.media):
                score, response = blind.get(row["id"], (row["score"], episode.response))
                row |= {"exchanged_score": score, "exchanged_response": response}

    def _among_ranks(self, tasks: Sequence[Task], run: Callable[[Sequence[Task]], list[Group]]) -> list[Group]:
        return self.runner.among_ranks(tasks, lambda places: run([tasks[place] for place in places]))

    def _sample(
        self, tasks: Sequence[Task], size: int, is_sampled: bool, exchange: Exchange | None = None
    ) -> list[Group]:
        runner, seed = self.runner, derive_seed(self.config.run.seed, "eval") if is_sampled else None
        is_repeatable = all(task.settings.env.deterministic for task in tasks if task.is_live)
        groups: list[Group] = []
        started = reported = time.monotonic()
        with self.cache.around(runner.sampler, is_repeatable) if self.cache else nullcontext(None) as sampler:
            for places in self._portions(tasks, size):
                groups += runner.sample(tasks, size, seed, 0, places, exchange, "evaluation", sampler)
                if (now := time.monotonic()) - reported > 15 and len(groups) < len(tasks):
                    left = (now - started) / len(groups) * (len(tasks) - len(groups))
                    log.info(f"  {len(groups)}/{len(tasks)} tasks, {duration(left)} left")
                    reported = now
        if exchange is None:
            return self.runner.score(groups)
        self.runner.scorers.apply([episode for group in groups for episode in group.episodes])  # a fault stops nothing
        return groups

    def _portions(self, tasks: Sequence[Task], size: int) -> Iterator[range]:
        """The indices of the tasks that the sampler is given together. They never depend on time.

        Each portion ends with a batch that is nearly empty, so there should be few. The first is small, for an early
        line of progress, and the others grow to several batches.
        """
        rollout, done = self.config.rollout, 0
        batches = 2 if rollout.sampler == "vllm" else 4  # vLLM is sent all their features at once
        least = max(4 * rollout.prompts_per_step, _FIRST_ROWS // size)
        most = max(least, batches * rollout.rows // size)
        if not all(isinstance(part, Image) for task in tasks for part in task.media):
            # Decoded frames and drawn pages must last in their caches until the tower has them.
            least = most = 4 * rollout.prompts_per_step
        while left := len(tasks) - done:
            count = min(max(least, 3 * done), most)
            count = left if left <= min(2 * count, most) else count
            yield range(done, done + count)
            done += count


def _save(
    home: RunFolder,
    out: Path,
    result: dict[str, Any],
    predictions: Sequence[dict[str, Any]],
    shown: Sequence[Episode] = (),
    videos: int = 0,
    before: Sequence[Prediction] = (),
) -> None:
    """Writes the result and predictions, with pictures and videos of the `shown` episodes, in the same order."""
    home.remove_evaluation(out)
    with files.atomically(out) as draft:
        for line in [line for line, episode in enumerate(shown) if episode.task.is_live][:videos]:
            if save_video(shown[line], draft / (video := f"videos/{line + 1:04}.mp4")):
                predictions[line]["video"] = video
        files.write_json(draft / RESULT, result)
        files.write_text(draft / PREDICTIONS, files.json_lines(predictions))
        if shown:
            album = album_of({line: [shown[line]] for line in _pictured_lines(before, predictions)})
            files.write_text(draft / PICTURES, json.dumps(album))


def _pictured_lines(before: Sequence[Prediction], predictions: Sequence[Prediction]) -> list[int]:
    """The lines of the predictions that a report shows. Before training, the first ones."""
    if not (changes := paired(before, predictions)):
        return list(range(len(predictions))[: 5 * EXAMPLES])
    in_turn = zip_longest(*(own[:EXAMPLES] for own in by_kind(changes).values()))
    return [change.after_line for row in in_turn for change in row if change]


@explaining_out_of_memory()
def evaluate_alone(
    load: Callable[[Embodiment | None], Policy],
    scorers: Scorers,
    splits: Splits,
    config: Config,
    home: RunFolder,
    out: Path,
    known: Embodiment | None,
    before: Sequence[Prediction],
) -> dict[str, Any]:
    """An evaluation of `splits.eval` outside training. The training tasks, if known, serve the baseline."""
    tasks, ranks = splits.eval, Ranks()
    with EnvPools() as envs:
        embodiment, _ = resolve_embodiment(config, Splits([], list(tasks)), envs, known)
        for reason in acting_conflicts(config):
            raise InputError(reason)
        check_success(tasks, envs)
        check_sampler(config, ranks)
        policy = load(embodiment)
        usable = screen(tasks, RolloutRunner(policy.renderer, envs, scorers), config.data)
        choose_path(policy, config.train.shared_context, usable.probe)
        log.info(f"Evaluating {len(usable.tasks)} tasks.")
        limits = fit_evaluation(config, usable.tasks, usable.extremes, policy.model)
        with closing(open_sampler(policy, config, ranks, limits=limits)) as sampler:
            damaged = DamagedImages(config.data.max_damaged * len(tasks))
            runner = RolloutRunner(policy.renderer, envs, scorers, sampler, ranks, damaged)
            evaluator = Evaluator(runner, config, splits.train, open_cache(policy, config))
            result = evaluator.test(usable.tasks, home, out, True, before)
        saved = files.read_json_lines(out / PREDICTIONS)
        constants = blind_predictions(runner, usable.tasks, splits.train, saved)
        return {**result, "baseline": constant_baseline(constants)}


def _pass_rates(groups: Sequence[Group], largest: int) -> dict[str, float]:
    # An episode that was lost after it acted counts as unsolved.
    counts = [(sum(not episode.lost_before_acting for episode in g.episodes), g.solved) for g in groups]
    sizes = sorted({2**power for power in range(largest.bit_length())} | {largest} - {0})
    rates = {k: [pass_at_k(samples, wins, k) for samples, wins in counts if samples >= k] for k in sizes}
    return {str(k): fmean(values) for k, values in rates.items() if values}
