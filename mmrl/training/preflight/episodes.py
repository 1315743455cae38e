"""Runs some episodes with no model, to find an environment's faults before any weights are loaded."""

from collections.abc import Iterable, Sequence

from mmrl.data.built_in import is_only_a_start
from mmrl.errors import InputError, Problem, RunError
from mmrl.log import log
from mmrl.rewards.scoring import Scorer
from mmrl.rewards.shaping import RETURN
from mmrl.rollout.rollout import Rollout
from mmrl.rollout.runner import RolloutRunner
from mmrl.rollout.scheduler import UNEQUAL_STARTS
from mmrl.rollout.transcript import JUNK
from mmrl.seeds import sample
from mmrl.types import Action, Episode, Task

BEGUN = 8  # tasks, unless all are
CONTINUED = 2  # of those, go on past their first step
_LONGEST = 15  # steps


def try_episodes(
    tasks: Sequence[Task], scorer: Scorer | None, runner: RolloutRunner, thorough: bool
) -> tuple[list[Episode], list[Problem]]:
    """Runs tasks of one environment. Returns their episodes, lost where the task is at fault, and warnings.

    `thorough` begins every task but those that are only a seed.
    """
    drawn = set(sample(tasks, BEGUN, "episodes"))
    chosen = [task for task in tasks if task in drawn or (thorough and not is_only_a_start(task))]
    limits = {task: min(task.max_steps, _LONGEST) if index < CONTINUED else 1 for index, task in enumerate(chosen)}
    has_expert = bool(tasks[0].recording) or runner.envs.spec(tasks[0].settings.env).has_expert

    def run(tasks: Sequence[Task]) -> dict[Task, Rollout]:
        rollouts = [runner.new_rollout(task, limits[task], expert=has_expert and task is chosen[0]) for task in tasks]
        try:
            runner.scheduler.run([[one] for one in rollouts], lambda ready: list(map(_any_action, ready)), quiet=True)
        except RunError as error:
            raise InputError(str(error)) from None
        return {one.task: one for one in rollouts}

    log.info(f"Trying {len(chosen)} of the tasks, without the model.")
    first = run(chosen)
    runner.scheduler.faults.clear()
    # A fault that passes is not the row's. A reset has had its tries already.
    again = [task for task, one in first.items() if one.started and one.episode.fault]
    limits[chosen[0]] = limits[chosen[0]] if chosen[0] in again else 1
    second = run([task for task in chosen if task in again or (task is chosen[0] and first[task].started)])
    episodes, warnings = [(second if task in again else first)[task].episode for task in chosen], []
    if scorer:
        runner.scorers.apply(episodes[:CONTINUED])
    if scorer and scorer.main == RETURN:
        warnings += _without_a_return(first.values())
    if len({step.state for tried in (first, first | second) for step in tried[chosen[0]].episode.steps[:1]}) > 1:
        warnings.append(chosen[0].problem(f"it starts differently the second time. {UNEQUAL_STARTS}", "warning"))
    if episodes[0].steps and episodes[0].steps[0].invalid and JUNK not in episodes[0].steps[0].action.text:
        warnings.append(chosen[0].problem("the environment refuses its own expert's first action.", "warning"))
    for task in [task for task in tasks if len(task.recording) > task.settings.env.max_steps][:1]:
        message = f"it has {len(task.recording)} steps, and env.max_steps is {task.settings.env.max_steps}."
        warnings.append(task.problem(message, "warning"))
    for task in [task for task in tasks if task.answer is not None and scorer and scorer.main == "success"][:1]:
        warnings.append(
            task.problem("it has an `answer`, which success does not read. Set rewards=[verifier].", "warning")
        )
    return episodes, warnings


def _without_a_return(rollouts: Iterable[Rollout]) -> list[Problem]:
    """Refuses an agent that gives its answer where a reward is read. `None` may be its way to give up on junk."""
    answers = [(one.task, one.answered.response) for one in rollouts if one.answered]
    remedy = f"which the reward {RETURN} counts as 0. Set rewards=[verifier] or your own, or have it give a number."
    for answer in (answer for _, answer in answers if answer is not None):
        raise InputError(f"The agent gave the text {answer!r:.60}, {remedy}")
    return [task.problem(f"the agent gave None, {remedy}", "warning") for task, _ in answers[:1]]


def _any_action(rollout: Rollout) -> Action | str:
    action = rollout.seen.expert_action
    return rollout.transcript.arbitrary() if action is None else rollout.written(action)
