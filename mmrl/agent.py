"""Puts a trained model to use from Python."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import PIL.Image

from mmrl.config.recipes import FROM_PYTHON, config_from, derive
from mmrl.config.schema import Config
from mmrl.config.tasks import TaskSettings
from mmrl.envs.observations import as_observation
from mmrl.envs.pools import EnvPools
from mmrl.envs.tools.definition import Toolsets
from mmrl.errors import InputError, suggest
from mmrl.modalities.screenshot import latest_screenshot
from mmrl.models.language_policy import LanguagePolicy
from mmrl.models.path_choice import choose_path
from mmrl.models.policy import Policy
from mmrl.models.request import EpisodeKey, Request
from mmrl.rewards.scoring import Scorers
from mmrl.rollout.runner import RolloutRunner
from mmrl.rollout.sampler import LocalSampler
from mmrl.rollout.transcript import Transcript, open_interface
from mmrl.runs.base_model import refuse_other_base
from mmrl.runs.export import export_config
from mmrl.runs.folder import RunFolder
from mmrl.runs.formats import EXPORT_MANIFEST, read_manifest
from mmrl.runs.policies import build_policy, open_policy
from mmrl.runs.prompting import Prompting
from mmrl.runs.selection import step_to_use
from mmrl.runs.trust import MODEL_CODE, refuse_untrusted_model
from mmrl.syntax.commands import SCREEN_ACTIONS
from mmrl.types import Action, Task

Picture = str | os.PathLike[str] | bytes | PIL.Image.Image


class Agent:
    """A trained policy. It sees prompts and images exactly as it did in training."""

    def __init__(
        self, policy: Policy, config: Config, prompting: Prompting, sources: Mapping[str, Prompting], toolsets: Toolsets
    ) -> None:
        self._policy, self._config, self._prompting, self._sources = policy, config, prompting, sources
        self._settings, self._toolsets = prompting.settings(config), toolsets
        self._runner = RolloutRunner(policy.renderer, EnvPools(), Scorers([]), LocalSampler(policy))
        self._task: Task | None = None
        self._latest: tuple[Transcript, Action] | None = None
        self._episode = EpisodeKey()

    def for_source(self, name: str) -> "Agent":
        """The same model, asked with the prompts, tools and limits of one training source. By default, the first's."""
        if self._sources and name not in self._sources:
            raise InputError(f"The model was trained on no source {name}. {suggest(name, self._sources)}")
        prompting = self._sources.get(name, self._prompting)
        return Agent(self._policy, self._config, prompting, self._sources, self._toolsets)

    def answer(
        self,
        prompt: str,
        images: Picture | Sequence[Picture] = (),
        *,
        videos: Any = (),
        max_new_tokens: int | None = None,
        spatial: bool | None = None,
        **columns: Any,
    ) -> str:
        """The greedy response, by default no longer than in training.

        The run's system prompt and template apply, and `columns` fill the template. With `spatial`, boxes and
        points come back in pixels of the first image. That is the default if the run trained on them alone.
        `videos` and `documents` are given as in a row. The run's tools are called as the model asks, and if it is
        still calling at `tools.max_calls`, the response is empty.
        """
        if not isinstance(self._policy, LanguagePolicy):
            raise InputError("This agent drives a robot, and writes no text. Call reset, and then act.")
        if max_new_tokens is not None and max_new_tokens < 1:
            raise InputError(f"max_new_tokens must be at least 1, not {max_new_tokens}.")
        pictures = images if isinstance(images, Sequence) and not isinstance(images, str | bytes) else [images]
        prompting = self._prompting if spatial is None else replace(self._prompting, spatial=spatial)
        row = {**columns, "prompt": prompt, "images": list(pictures)} | ({"videos": videos} if videos else {})
        limit = {"max_new_tokens": max_new_tokens} if max_new_tokens else {}
        settings = TaskSettings.model_validate(dict(self._settings) | limit)
        rollout = self._runner.new_rollout(self._toolsets.attach(prompting.task(row, settings)))
        self._runner.scheduler.run([[rollout]], self._runner.act, quiet=True)
        episode = rollout.episode
        if episode.fault:
            raise InputError(episode.fault)
        return episode.response

    def reset(self, prompt: str = "", **columns: Any) -> None:
        """Begin an episode. `prompt` is the task, unless the observations state it, and `columns` fill the template."""
        task = self._prompting.task({**columns, "prompt": prompt}, self._settings, live=True)
        self._task, self._latest, self._episode = self._toolsets.attach(task), None, EpisodeKey()

    def act(self, observation: Any) -> Action:
        """The greedy action after an observation, which is anything that an `Env` may return.

        On a `Screenshot`, its `command` has points in that screenshot's pixels. If the model wrote nothing that can
        be carried out, `command` is None and `error` says why. The episode is remembered until the next `reset`.
        For a robot, `controls` is a chunk [moves, values] in its own units.
        """
        if self._task is None:
            raise InputError("Call reset before the first act of each episode.")
        seen = as_observation(observation)
        if self._latest:
            transcript = self._latest[0].after(self._latest[1], seen)
        elif self._prompting.actions and not latest_screenshot([seen]):
            raise InputError("This agent acts on screens. Wrap the picture or its path in mmrl.Screenshot(...).")
        else:
            actions = self._prompting.actions or SCREEN_ACTIONS
            transcript = open_interface(self._policy.renderer, self._settings.env, actions).begin(self._task, seen)
        self._latest = transcript, action = self._past_tool_calls(transcript)
        return transcript.for_env(action)

    def _past_tool_calls(self, transcript: Transcript) -> tuple[Transcript, Action]:
        while True:
            request = Request(transcript.context, max_new_tokens=self._settings.max_new_tokens, episode=self._episode)
            if not (action := transcript.read(self._runner.sampler.sample([request])[0])).is_call:
                return transcript, action
            if sum(earlier.is_call for earlier in transcript.taken) >= self._settings.tools.max_calls:
                return transcript, replace(action, command=None, error="No calls are left.")
            tools = self._runner.envs.tools(transcript.task)
            result = tools.submit(action, transcript.task, transcript.image, "", last=False).result()
            tools.flush()
            assert result.observation is not None
            transcript = transcript.after(action, result.observation)


def load_agent(
    path: str | os.PathLike[str],
    *,
    checkpoint: str | int = "best",
    device: str = "auto",
    tools: Sequence[Callable[..., Any]] = (),
    base: str | os.PathLike[str] | None = None,
    family: str | None = None,
    trust_remote_code: bool = False,
) -> Agent:
    """Open a run folder at `checkpoint` (`"best"`, `"last"` or a step), or an export.

    `"best"` is the checkpoint that the run's verdict is about, and is refused if that model has collapsed.
    Opening one runs no code of its own, so pass those of its `tools` that are not built in. `base` is the folder or
    Hub id of a run's or an adapter's base model, if it is no longer where it was. `family` (as `file.py:Class`) and
    `trust_remote_code` are needed where the run had them, unless it is a run that you trained on this machine.
    """
    path, name = Path(path).expanduser(), None if base is None else os.path.expanduser(base)  # noqa: PTH111 - keeps ./
    code = {key: value for key, value in zip(MODEL_CODE, (family, trust_remote_code), strict=True) if value}
    if (path / EXPORT_MANIFEST).exists():
        if checkpoint not in ("best", "last"):
            raise InputError(f"{path} is an export, which holds one model. For another checkpoint, name the run.")
        manifest = read_manifest(path / EXPORT_MANIFEST)
        config, embodiment = export_config(path, manifest, device, name)
        config = _with_code(config, manifest, code)
        policy = build_policy(config, embodiment, trainable=False)
        refuse_other_base(config.model.adapter, config.model.name, "Say where the original is with base=FOLDER.")
        choose_path(policy, True)
    else:
        folder = RunFolder.existing(path)
        manifest, step = folder.manifest(), step_to_use(folder, checkpoint)
        config = folder.config({"model.device": device} | ({"model.name": name} if name else {}) | code)
        refuse_untrusted_model(config.model, code)
        policy = open_policy(folder, config, step)
        policy.share_context(manifest["shared_context"])
    first = Prompting(**manifest["prompting"])
    sources = {name: Prompting(**own) for name, own in manifest.get("source_prompting", {}).items()}
    toolsets = _toolsets([own.settings(config) for own in (first, *sources.values())], tools)
    return Agent(policy, config, first, sources, toolsets)


def _with_code(config: Config, manifest: Mapping[str, Any], code: Mapping[str, Any]) -> Config:
    """Adds the model code that the user named. An export says that it needs code, but never where that is."""
    if (family := manifest.get("family")) and "model.family" not in code:
        raise InputError(f"This model was trained with a family of your own. Pass family='file.py:{family}'.")
    if manifest.get("remote_code") and "model.trust_remote_code" not in code:
        raise InputError("This model runs code of its own. Read its Python files, and pass trust_remote_code=True.")
    named = config_from(code).model
    return derive(config, {"model.family": named.family, "model.trust_remote_code": named.trust_remote_code})


def _toolsets(settings: Sequence[TaskSettings], given: Sequence[Callable[..., Any]]) -> Toolsets:
    own = dict.fromkeys(name for source in settings for name in source.tools.use if ":" in name)
    functions = {FROM_PYTHON + getattr(function, "__name__", repr(function)): function for function in given}
    if functions.keys() != own.keys():
        names = ", ".join(name.removeprefix(FROM_PYTHON) for name in own)
        raise InputError(f"This model was trained with {len(own)} tools of your own. Pass tools=[{names}].")
    return Toolsets(settings, functions)
