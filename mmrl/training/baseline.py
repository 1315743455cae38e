"""The input-blind baseline: constant responses to questions, and constant actions in an environment."""

from collections.abc import Sequence
from statistics import fmean

from mmrl.grouping import grouped
from mmrl.log import log
from mmrl.rewards.baseline import best_constants
from mmrl.rollout.blind import script_of
from mmrl.rollout.runner import RolloutRunner
from mmrl.runs.changes import Prediction
from mmrl.runs.records import identify, saved_script
from mmrl.types import Script, Task


def blind_predictions(
    runner: RolloutRunner, tasks: Sequence[Task], train: Sequence[Task] = (), model: Sequence[Prediction] = ()
) -> list[Prediction]:
    """The best constant response and its score, for each task but those that the `model` left unscored."""
    unscored = {row["id"] for row in model if row["score"] is None}
    tasks = [task for task in tasks if task.id not in unscored]
    rows: list[dict[str, object]] = []
    for scorer, questions in runner.scorers.split(task for task in tasks if not (task.has_env or task.trajectory)):
        known = [task for task in train if task.settings.scoring == questions[0].settings.scoring]
        constants = best_constants(scorer, questions, known, {row["id"]: row["response"] for row in model})
        if scorer.is_spent():  # a baseline of some tasks or candidates would be too low
            log.warning(f"There is no input-blind baseline: the reward {scorer.main} has had all its `probes`.")
            return []
        rows += [{**identify(task), "response": text, "score": score} for task, (text, score) in constants.items()]
    in_env = grouped((task for task in tasks if task.has_env), lambda task: (task.source, task.settings.kind))
    for own in in_env.values():
        ids = {task.id for task in own}
        rows += _scripted(runner, own, [row for row in model if row["id"] in ids])
    scores = [score for row in rows if isinstance(score := row["score"], float | int)]
    if not model or not scores:
        return [row for row in rows if row["score"] is not None]
    return [row | {"score": min(0.0, *scores)} if row["score"] is None else row for row in rows]


def _scripted(runner: RolloutRunner, tasks: Sequence[Task], model: Sequence[Prediction]) -> list[dict[str, object]]:
    """Runs one constant script, modelled on the expert's actions or else on the model's best episodes."""
    known = [task for task in tasks if task.recording or runner.envs.spec(task.settings.env).has_expert]
    examples = [script_of(e) for e in runner.follow(known, [None] * len(known), quiet=True) if e.fault is None]
    script, described = runner.interface(tasks[0]).blind_script(examples or _best_scripts(model))
    if not script:
        return []
    episodes = runner.follow(tasks, [script] * len(tasks), quiet=True)
    runner.scorers.apply(episodes)
    shown = {"response": described, "is_script": True}
    return [{**identify(episode.task), **shown, "score": episode.score} for episode in episodes]


def _best_scripts(model: Sequence[Prediction]) -> list[Script]:
    rows = [row for row in model if row["score"] is not None and not row["fault"] and "steps" in row]
    usual = fmean(row["score"] for row in rows) if rows else 0.0
    return [saved_script(row) for row in rows if row["score"] >= usual - 1e-9]
