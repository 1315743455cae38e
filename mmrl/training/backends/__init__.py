"""Training backends: how the ranks hold a policy's weights, gradients and optimiser (DDP, FSDP2 or ZeRO)."""

from importlib.util import find_spec

from mmrl.config.schema import Config
from mmrl.errors import InputError
from mmrl.models.policy import Policy
from mmrl.ranks import Ranks
from mmrl.training.backends.base import Backend


def check_backend(config: Config, ranks: Ranks) -> None:
    if ranks.count > 1 and config.train.backend.startswith("zero") and find_spec("deepspeed") is None:
        raise InputError(f"train.backend={config.train.backend} needs DeepSpeed. Run: pip install deepspeed")
    if config.train.optimizer == "adamw_8bit" and find_spec("bitsandbytes") is None:
        raise InputError("train.optimizer=adamw_8bit needs bitsandbytes. Run: pip install bitsandbytes")


def will_shard(config: Config, ranks: Ranks) -> bool:
    return ranks.count > 1 and config.train.backend in ("fsdp2", "zero3")


def open_backend(policy: Policy, config: Config, ranks: Ranks) -> Backend:
    """Opens the recipe's backend, which serves all stages of a run."""
    if config.train.optimizer == "adamw_8bit":
        from mmrl.training.backends.eight_bit import EightBitBackend

        return EightBitBackend(policy, ranks)
    if ranks.count == 1 or config.train.backend == "ddp":
        return Backend(policy, ranks)
    if config.train.backend == "fsdp2":
        from mmrl.training.backends.fsdp import FsdpBackend

        return FsdpBackend(policy, ranks)
    from mmrl.training.backends.zero import Zero2Backend, Zero3Backend

    return (Zero2Backend if config.train.backend == "zero2" else Zero3Backend)(policy, ranks)
