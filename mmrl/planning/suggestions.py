"""The settings that would make a recipe fit a smaller card, at the least cost."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from mmrl.config.recipes import derive
from mmrl.errors import InputError
from mmrl.planning.planner import MemoryPlan, Planner

_ROWS, _TOKENS = "rollout.batch_size", "train.micro_batch_tokens"


@dataclass(frozen=True)
class Tradeoff:
    """Settings that save memory, and what they cost."""

    cost: str
    settings: dict[str, Any]
    keeps_run: bool = True  # a run that has begun resumes with them


_SMALLER = Tradeoff("smaller batches", {})
_SPLIT = Tradeoff("groups are split, so their prompts are computed several times", {})


@dataclass(frozen=True)
class Suggestion:
    """Overrides, and the plan of the recipe with them."""

    overrides: list[str]  # as they are written on a command line
    costs: list[str]
    plan: MemoryPlan


class Advisor:
    """Finds settings with which a recipe fits a card, trying the least costly trade-offs first."""

    def __init__(self, planner: Planner, resuming: bool = False) -> None:
        """For a run that is `resuming`, it suggests only settings that the run can resume with."""
        self._planner = planner
        self._tradeoffs = [own for own in _tradeoffs(planner) if own.keeps_run or not resuming]
        self._planners: dict[str, Planner | None] = {}

    def suggest(self, card: int) -> Suggestion | None:
        """Adds trade-offs until the plan leaves the spare room, and then takes back each that is not needed."""
        made: list[Tradeoff] = []
        for tradeoff in self._tradeoffs:
            if self._changed([*made, tradeoff]) is None:  # the recipe's other settings rule it out
                continue
            made.append(tradeoff)
            if found := self._try(made, card):
                break
        else:
            return None
        for tradeoff in reversed(made[1:-1]):
            fewer = [own for own in made if own is not tradeoff]
            if without := self._try(fewer, card):
                made, found = fewer, without
        return found

    def _try(self, made: Sequence[Tradeoff], card: int) -> Suggestion | None:
        if (planner := self._changed(made)) is None:
            return None
        plan, floor, config = planner.plan(card), planner.unsplit, self._planner.config
        is_split = plan.batches.rows < floor.rows or plan.batches.tokens < floor.tokens
        if not plan.has_spare or (is_split and _SPLIT not in made):
            return None
        settings = {key: value for own in made for key, value in own.settings.items()}
        wanted = self._planner.wanted
        sizes = {_ROWS: (plan.batches.rows, wanted.rows), _TOKENS: (plan.batches.tokens, wanted.tokens)}
        settings |= {key: chosen for key, (chosen, most) in sizes.items() if chosen < most}
        pasted = planner.changed(derive(config, settings)).plan(card)
        costs = [own.cost for own in made if own is not _SMALLER and (own is not _SPLIT or is_split)]
        overrides = [f"{key}={str(value).lower()}" for key, value in settings.items()]
        return Suggestion(overrides, costs or [_SMALLER.cost if settings else "vLLM has a smaller cache"], pasted)

    def _changed(self, made: Sequence[Tradeoff]) -> Planner | None:
        """The planner for the recipe with these trade-offs and no batch sizes, or None if that is invalid."""
        settings = {key: value for own in made for key, value in own.settings.items()}
        if (key := repr(settings)) not in self._planners:
            try:
                config = derive(self._planner.config, settings | {_ROWS: None, _TOKENS: None})
                self._planners[key] = self._planner.changed(config)
            except InputError:
                self._planners[key] = None
        return self._planners[key]


def _tradeoffs(planner: Planner) -> Iterator[Tradeoff]:
    """The trade-offs that apply. Those that cost only time come before those that change what is learned."""
    config, gpus, has_expert = planner.config, planner.gpus, bool(planner.shape.expert.layers)
    model, train, rollout = config.model, config.train, config.rollout
    yield _SMALLER
    if train.shared_context is False:
        yield Tradeoff("the shared-context path is taken", {"train.shared_context": True})
    if not train.activation_checkpointing and not has_expert:
        yield Tradeoff("each layer runs twice in an update", {"train.activation_checkpointing": True})
    if gpus > 1 and train.backend in ("ddp", "zero2"):
        yield Tradeoff("the GPUs exchange weights in every pass", {"train.backend": "fsdp2"})
    if rollout.staleness:
        yield Tradeoff("sampling waits for each update", {"rollout.staleness": 0}, keeps_run=False)
    if rollout.sampler == "vllm" and not config.vllm.url:
        yield Tradeoff("sampling is slower without vLLM", {"rollout.sampler": "local"})
    yield _SPLIT
    if model.dtype == "float32" and planner.auto_dtype.itemsize == 2:
        yield Tradeoff("products are rounded to 16 bits", {"model.dtype": "auto"}, keeps_run=False)
    if train.optimizer == "adamw":
        yield Tradeoff("Adam's moments are rounded to 8 bits", {"train.optimizer": "adamw_8bit"}, keeps_run=False)
    if model.tower != "frozen":
        yield Tradeoff("the tower is not trained", {"model.tower": "frozen"}, keeps_run=False)
    for part, name in {"language": "language model", **({"expert": "action expert"} if has_expert else {})}.items():
        if getattr(model, part) == "full":
            cost = f"the {name} is trained through LoRA, which needs a higher learning rate"
            yield Tradeoff(cost, {f"model.{part}": "lora"}, keeps_run=False)
    if not model.quantization:
        yield Tradeoff("frozen weights are rounded to 4 bits", {"model.quantization": "4bit"}, keeps_run=False)
