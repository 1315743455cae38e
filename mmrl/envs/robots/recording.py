"""Has a simulator's scripted expert make demonstrations."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from mmrl.envs.pool import EnvFault
from mmrl.envs.worlds import Worlds
from mmrl.errors import InputError
from mmrl.log import log
from mmrl.types import Observation, Task, Text


def record_expert(worlds: Worlds, tasks: Sequence[Task], every: int) -> list[Task]:
    """Those of its episodes that succeed, each observed once in `every` moves."""
    if not (worlds.offer.robot and worlds.offer.robot.has_expert):
        raise InputError("Cloning needs demonstrations. Name them in data.demonstrations, or give the env an `expert`.")
    log.info(f"Recording the expert on {len(tasks)} tasks.")
    pool, waiting, shown, cause = worlds.pools["live"], list(tasks), [], "it has no moves for them, or fails"
    try:
        leases = list(islice(iter(pool.lease, None), len(tasks)))
        while waiting:
            calls = [(task := waiting.pop(0), lease.call("record", task, every)) for lease in leases[: len(waiting)]]
            for task, call in calls:
                try:
                    recorded = call.result()
                except EnvFault as fault:
                    recorded, cause = None, str(fault).rstrip(".")
                if recorded:
                    prompt = Observation((Text(task.prompt.text or recorded[0]),))
                    shown.append(
                        replace(task, id=f"shown-{task.id}", prompt=prompt, env="shown", trajectory=recorded[1])
                    )
    finally:
        pool.reclaim()
    if not shown:
        raise InputError(f"The expert solved none of {len(tasks)} tasks: {cause}. Name a file in data.demonstrations.")
    if len(shown) < len(tasks):
        log.warning(f"The expert solved {len(shown)} of the {len(tasks)} tasks. The others are left out: {cause}.")
    return shown
