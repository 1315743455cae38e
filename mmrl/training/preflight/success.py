"""Checks that an environment reports the success that a recipe depends on."""

from collections.abc import Sequence

from mmrl.config.schema import Config
from mmrl.config.stages import plan_stages
from mmrl.envs.pool import EnvFault
from mmrl.envs.pools import EnvPools
from mmrl.errors import InputError
from mmrl.rewards.shaping import RETURN
from mmrl.types import Task


def check_success(config: Config, envs: EnvPools) -> None:
    """Raises `InputError` if the recipe needs to know which episodes succeed, and the environment never says."""
    first = config.rewards[0]
    paid = any(reward.name == "success" for reward in config.rewards)
    masked = first.name == RETURN and first.success is None and _masks_by_success(config)
    if config.env.name is None or not (paid or masked):
        return
    try:
        if envs.ask("reports_success"):
            return
    except EnvFault as fault:
        raise InputError(f"The environment {config.env.name} cannot be played. {fault}") from None
    unpaid = "the reward success is always 0. Set 'rewards=[return]'"
    effect = unpaid if paid else "algorithm.success_range masks every group"
    raise InputError(
        f"{config.env.name} does not report success, so {effect}. To count a return of 100 as solved, set "
        "'rewards=[{name: return, success: 100}]'. If it is a Gymnasium environment whose info does tell, name that "
        "entry in env.options.success_key."
    )


def check_selectors(config: Config, tasks: Sequence[Task]) -> None:
    """Raises `InputError` for a row of `web` that has only an `answer`, where that is not what is scored."""
    if config.env.name == "web" and [reward.name for reward in config.rewards] == ["success"]:
        for task in (task for task in tasks if task.answer is not None and not task.columns.get("success")):
            raise InputError(
                f"{task.name} has no `success` selector, so the reward success is always 0. Add one, or set "
                "'rewards=[verifier]' to judge its `answer`."
            )


def _masks_by_success(config: Config) -> bool:
    return any(plan.config.algorithm.success_range[0] > 0 for plan in plan_stages(config))
