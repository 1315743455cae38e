"""All the environments of a run. Workers start when they are first needed, and last until this is closed."""

from functools import cached_property
from typing import Any, Self

from mmrl.config.tasks import EnvConfig
from mmrl.envs.batch import BatchPool
from mmrl.envs.loading import make_env
from mmrl.envs.pool import EnvFault, LocalPool, Pool, WorkerPool, options_of
from mmrl.envs.question import QuestionPool
from mmrl.envs.recorded import Recorded
from mmrl.envs.wrapper import EnvSpec, EnvWrapper
from mmrl.errors import InputError, suggest
from mmrl.syntax.commands import SCREEN_ACTIONS, Actions


class EnvPools:
    def __init__(self, config: EnvConfig, gpu: str | None = None) -> None:
        """Given a `gpu`, as CUDA_VISIBLE_DEVICES names it, local workers see no other."""
        self.config = config
        self.pools: dict[str, Pool] = {  # by `Task.env`. A task's own images stay where they are
            "question": QuestionPool(config.processes),
            "recorded": LocalPool(
                lambda: EnvWrapper(Recorded(config.max_corrections), to_observation=lambda seen: seen)
            ),
        }
        if (name := config.name) and config.workers == 0:
            self.pools["live"] = LocalPool(
                lambda: make_env(name, options_of(config, 0)),
                most=1,
                timeout=config.timeout,
                start_timeout=config.start_timeout,
            )
        elif name:
            self.pools["live"] = (BatchPool if config.batch else WorkerPool)(config, gpu)

    @cached_property
    def spec(self) -> EnvSpec:
        """Asking starts the first worker, so this is where a wrong name or option shows."""
        if "live" not in self.pools:
            return EnvSpec(SCREEN_ACTIONS, has_expert=False)
        try:
            offer: EnvSpec = self.ask("spec")
        except EnvFault as fault:
            raise InputError(f"The environment {self.config.name} cannot start. {fault}") from None
        return offer

    @cached_property
    def actions(self) -> Actions:
        """Those that the policy may take on a screen."""
        offered = self.spec.actions
        for name in set(self.config.actions or ()) - offered.keys():
            raise InputError(f"env.actions: there is no action {name}. {suggest(name, offered)}")
        return {name: offered[name] for name in self.config.actions or offered}

    def ask(self, method: str, *arguments: Any) -> Any:
        """One call of the live environment's `EnvWrapper`, while no episode is being played."""
        pool = self.pools["live"]
        try:
            return pool.lease().call(method, *arguments).result()
        finally:
            pool.reclaim()

    def reclaim(self) -> None:
        for pool in self.pools.values():
            pool.reclaim()

    def close(self) -> None:
        for pool in self.pools.values():
            pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
