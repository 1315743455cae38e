"""The settings that a source owns: its environment, tools, rewards, prompts and limits."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from mmrl.config.section import Count, Number, Positive, Rate, Section
from mmrl.redaction import is_redacted


class EnvConfig(Section):
    name: str | None = None
    """Where tasks are played: `miniwob`, `web`, `maniskill`, `libero`, `reach`, a Gymnasium id or `file.py:Class`."""
    options: dict[str, Any] = {}
    """Keyword arguments for it."""
    max_steps: Positive = 15
    """An episode is cut off after so many actions. A robot's chunk is one, and by default it has its own limit."""
    step_rewards: Literal["always", "gated"] = "always"
    """`gated` pays the steps' own rewards only in an episode that is solved."""

    history: Count | None = 2
    """How many earlier observations keep their images. `null` keeps all. Text and actions always stay."""
    syntax: Literal["json", "ui_tars"] = "json"
    """How actions on a screen are described and demonstrated. Either is understood."""
    actions: Annotated[list[str], Field(min_length=1)] | None = None
    """The actions on a screen that are allowed. By default, all that the environment has."""
    describe_actions: bool = True
    """List them in the prompt. A model that learns them from demonstrations can do without."""
    marks: bool = False
    """Number the controls on each screenshot, so that an action can name one in place of a point."""
    max_corrections: Count | None = 2
    """On a recorded episode, the wrong actions that are put right before the next one ends it. `null` has no limit."""

    workers: Annotated[Count, Field(le=1024)] | None = None
    """Processes, each playing one episode at a time. By default 4, or one an instance. 0 plays in the trainer's."""
    batch: Annotated[Positive, Field(le=65536)] | None = None
    """Play so many episodes at once in one batched simulator, such as ManiSkill's on a GPU, in place of workers."""
    instances: list[str] = []
    """Copies of an app, such as their URLs. An episode has one to itself, as the option `instance`."""
    ray: str | None = None
    """The address of a Ray cluster on which the workers run, or `auto` for the one on this machine."""
    ray_options: dict[str, Any] = {}
    """Ray's options for each worker's actor, such as `resources`, `num_gpus` and `runtime_env`."""
    deterministic: bool = False
    """Wait for every worker before each round of actions, so that a run can be repeated bit for bit."""
    timeout: Rate = 60.0
    """Seconds that a reset or a step may take before its worker is replaced."""
    start_timeout: Rate = 120.0
    """Seconds that a worker may take to start."""
    max_growth_mb: Positive = 1024
    """A worker whose memory has grown by this much since its first episode is replaced before its next."""

    @property
    def processes(self) -> int:
        return self.batch or self.workers or len(self.instances) or 4

    @model_validator(mode="after")
    def _can_be_played(self) -> Self:
        if self.name is None and (self.options or self.instances):
            raise ValueError("options and instances are for an environment. Name one in env.name")
        if self.batch and (self.instances or self.workers not in (None, 1)):
            raise ValueError("a batch is played by one worker. Unset workers and instances")
        whole = [instance for instance in self.instances if not is_redacted(instance)]  # stored ones may look alike
        if len(set(whole)) < len(whole):
            raise ValueError("an instance is listed twice, so two episodes would share it. List each once")
        if self.instances and (self.workers or 0) > len(self.instances):
            raise ValueError(f"{self.workers} workers need as many instances, and there are {len(self.instances)}")
        return self


class RewardConfig(Section):
    name: str
    """`verifier` (each row's own), a built-in reward's name, `file.py:function` or `module:function`."""
    weight: Annotated[float, Number] = 1.0
    """Its factor in the reward."""
    options: dict[str, Any] = {}
    """Keyword arguments for it."""
    success: Annotated[float, Number] | None = None
    """The least score of the first reward that counts as solved. By default the verifier's own, or else 1."""
    timeout: Rate | None = None
    """Seconds for a call of your own reward, by default 60. Set for one from a file, it runs in a separate process."""
