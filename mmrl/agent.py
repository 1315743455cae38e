"""Puts a trained model to use from Python."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import PIL.Image

from mmrl.config.schema import Config
from mmrl.envs.observations import as_observation
from mmrl.errors import InputError
from mmrl.modalities.commands import SCREEN_ACTIONS
from mmrl.modalities.screenshot import latest_screenshot
from mmrl.models.language_policy import LanguagePolicy
from mmrl.models.policies import build_policy
from mmrl.models.policy import Policy
from mmrl.models.sharing import choose_path
from mmrl.rollout.robot_transcript import open_interface
from mmrl.rollout.sampler import LocalSampler, Request
from mmrl.rollout.transcript import Transcript
from mmrl.runs import files
from mmrl.runs.checkpoints import open_policy
from mmrl.runs.export import MANIFEST, export_config
from mmrl.runs.folder import RunFolder
from mmrl.runs.prompting import Prompting
from mmrl.types import Action, Task

Picture = str | os.PathLike[str] | bytes | PIL.Image.Image


class Agent:
    """A trained policy. It sees prompts and images exactly as it did in training."""

    def __init__(self, policy: Policy, prompting: Prompting, config: Config) -> None:
        self._policy, self._prompting = policy, prompting
        self._interface = open_interface(policy.encoder, config, prompting.actions or SCREEN_ACTIONS)
        self._task: Task | None = None
        self._latest: tuple[Transcript, Action] | None = None

    def answer(
        self,
        prompt: str,
        images: Picture | Sequence[Picture] = (),
        *,
        max_new_tokens: int | None = None,
        spatial: bool | None = None,
        **columns: Any,
    ) -> str:
        """The greedy response, by default no longer than in training.

        The run's system prompt and template apply, and `columns` fill the template. With `spatial`, boxes and
        points come back in pixels of the first image. That is the default if the run trained on them alone.
        """
        if not isinstance(self._policy, LanguagePolicy):
            raise InputError("This agent drives a robot, and writes no text. Call reset, and then act.")
        if max_new_tokens is not None and max_new_tokens < 1:
            raise InputError(f"max_new_tokens must be at least 1, not {max_new_tokens}.")
        pictures = images if isinstance(images, Sequence) and not isinstance(images, str | bytes) else [images]
        prompting = self._prompting if spatial is None else replace(self._prompting, spatial=spatial)
        task = prompting.task({**columns, "prompt": prompt, "images": list(pictures)})
        encoder = self._policy.encoder
        context = encoder.task_context(task)
        text = LocalSampler(self._policy, max_new_tokens).sample([Request(context)])[0].text
        return encoder.to_pixels(context, text) if task.spatial else text

    def reset(self, prompt: str = "", **columns: Any) -> None:
        """Begin an episode. `prompt` is the task, unless the observations state it, and `columns` fill the template."""
        self._task, self._latest = self._prompting.task({**columns, "prompt": prompt}, live=True), None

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
            transcript = self._interface.begin(self._task, seen)
        action = transcript.read(LocalSampler(self._policy).sample([Request(transcript.context)])[0])
        self._latest = transcript, action
        return replace(action, text=transcript.in_pixels(action))


def load_agent(path: str | os.PathLike[str], *, checkpoint: str | int = "last", device: str = "auto") -> Agent:
    """Open a run folder at `checkpoint` (`"best"`, `"last"` or a step), or an export."""
    path = Path(path).expanduser()
    if (path / MANIFEST).exists():
        if checkpoint != "last":
            raise InputError(f"{path} is an export, which holds one model. For another checkpoint, name the run.")
        manifest = files.read_versioned(path / MANIFEST)
        policy = build_policy(config := export_config(path, manifest, device))
        choose_path(policy, True)
    else:
        folder = RunFolder.existing(path)
        manifest, step = folder.manifest(), folder.find_step(checkpoint)
        policy = open_policy(folder, config := folder.config({"model.device": device}), step)
        policy.share_context(manifest["shared_context"])
    return Agent(policy, Prompting(**manifest["prompting"]), config)
