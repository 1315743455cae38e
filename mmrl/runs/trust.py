"""Keeps a run folder from someone else from running code just by being opened.

A run's settings name the code of its model, rewards, tools and environment, and hosts to contact. Each such risk is
taken only if this user has trained with it, or names it again on the command line.
"""

import json
from collections.abc import Container, Iterable
from itertools import filterfalse

from mmrl.caches import cache_file, write_note
from mmrl.config.schema import Config, ModelConfig
from mmrl.config.stages import all_settings
from mmrl.config.tasks import TaskSettings, ToolConfig
from mmrl.errors import InputError
from mmrl.redaction import redact_urls
from mmrl.user_code import FROM_PYTHON

MODEL_CODE = ("model.family", "model.trust_remote_code")


def trust(config: Config) -> None:
    """Records that this user has trained with a recipe's risks, without secrets, which a digest would let one guess."""
    risks = [*_model_risks(config.model).values(), *config.data.modalities, *download_risks(config)]
    risks += cache_risks(config)
    for settings in (config.task_settings(), *all_settings(config)):
        risks += [*tool_risks(settings.tools.entries), *reward_risks(settings), *env_risks(settings)]
    for risk in set(risks):
        write_note("trusted", redact_urls(risk))


def is_trusted(risk: str) -> bool:
    """Whether this user has trained with it. The first release recorded it with its secrets."""
    return any(cache_file("trusted", form).exists() for form in (redact_urls(risk), risk))


def refuse_untrusted(lead: str, risks: Iterable[str], remedy: str) -> None:
    for risk in filterfalse(is_trusted, risks):
        raise InputError(f"{lead} {risk}, which you have not trained with on this machine. If you trust it, {remedy}")


def refuse_untrusted_model(model: ModelConfig, named: Container[str]) -> None:
    """Refuses a run's model code, unless it is trusted or its key is among those `named` again."""
    for key, risk in _model_risks(model).items():
        if key not in named:
            word, argument = (model.family, repr(model.family)) if key == "model.family" else ("true", "True")
            remedy = f"add {key}={word}, or in Python load_agent(..., {key.removeprefix('model.')}={argument})."
            refuse_untrusted("Loading this run would run", [risk], remedy)


def own_code(names: Iterable[str]) -> list[str]:
    """The names that would import a user's code."""
    return [name for name in names if ":" in name and not name.startswith(FROM_PYTHON)]


def tool_risks(entries: Iterable[ToolConfig]) -> list[str]:
    """A user's code, and options, which may name a command, a host or a file to read."""
    risky = [entry for entry in entries if not entry.is_portable]
    with_options = [json.dumps([own.name, own.options], sort_keys=True) for own in risky if own.options]
    return own_code(own.name for own in risky) + with_options


def trusted_tools(config: Config) -> list[ToolConfig]:
    """The tools of a run's sources that this user has trained with."""
    entries = (entry for settings in all_settings(config) for entry in settings.tools.entries)
    return [entry for entry in entries if all(map(is_trusted, tool_risks([entry])))]


def reward_risks(settings: TaskSettings) -> list[str]:
    code = own_code(reward.name for reward in settings.rewards)
    # A judge names a host or a model, and its `settings` may name that model's code.
    named = (r.options for r in settings.rewards if r.name == "judge" or '"url"' in json.dumps(r.options))
    return code + [json.dumps(options, sort_keys=True) for options in named]


def env_risks(settings: TaskSettings) -> list[str]:
    if (env := settings.env).name in (None, "miniwob", "reach", "libero"):
        return []
    return [json.dumps([env.name, env.options, env.instances], sort_keys=True)]


def download_risks(config: Config) -> list[str]:
    sources = [*config.data.sources("train"), *config.data.sources("eval")]
    return [f"the URLs in {source.path}" for source in sources if source.allow_urls]


def cache_risks(config: Config) -> list[str]:
    """The folder that evaluations would take features and responses from, if the recipe names one."""
    return [f"the cache in {config.eval.cache_dir}"] if config.eval.cache_dir else []


def _model_risks(model: ModelConfig) -> dict[str, str]:
    """The code that loading the model would run, by the key that asks for it."""
    risks = {"model.family": f"the family {model.family}"} if model.family else {}
    return risks | ({"model.trust_remote_code": f"the code of {model.name}"} if model.trust_remote_code else {})
