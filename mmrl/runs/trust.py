"""Keeps a run folder from someone else from running code just by being opened.

A run's settings name the code of its model, rewards, tools and environment, and hosts to contact. Each such risk is
taken only if this user has trained with it, or names it again on the command line.
"""

import hashlib
from collections.abc import Container, Iterable
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from mmrl.config.recipes import FROM_PYTHON
from mmrl.config.schema import ModelConfig
from mmrl.errors import InputError
from mmrl.redaction import redact_urls

MODEL_CODE = ("model.family", "model.trust_remote_code")


def own_code(names: Iterable[str]) -> list[str]:
    """Those that would be imported."""
    return [name for name in names if ":" in name and not name.startswith(FROM_PYTHON)]


def model_risks(model: ModelConfig) -> dict[str, str]:
    """The code that loading the model would run, by the key that asks for it."""
    risks = {"model.family": f"the family {model.family}"} if model.family else {}
    return risks | ({"model.trust_remote_code": f"the code of {model.name}"} if model.trust_remote_code else {})


def refuse_untrusted_model(model: ModelConfig, named: Container[str]) -> None:
    """For a run's own settings. `named` are the keys that the user gave again."""
    for key, risk in model_risks(model).items():
        if key not in named and not is_trusted(risk):
            word, argument = (model.family, repr(model.family)) if key == "model.family" else ("true", "True")
            raise InputError(
                f"Loading this run would run {risk}, which you have not trained with on this machine. If you trust "
                f"it, add {key}={word}, or in Python load_agent(..., {key.removeprefix('model.')}={argument})."
            )


def trust(risk: str) -> None:
    """It is recorded as a run stores it, without the secrets of URLs, which a digest would let one guess."""
    record = _record(redact_urls(risk))
    with suppress(OSError):  # with a read-only home, the user is only asked to name it again
        record.parent.mkdir(parents=True, exist_ok=True)
        record.touch()


def is_trusted(risk: str) -> bool:
    """Runs of the first release hold their secrets, and were recorded with them."""
    return _record(redact_urls(risk)).exists() or _record(risk).exists()


def _record(risk: str) -> Path:
    return user_cache_path("mmrl") / "trusted" / hashlib.sha256(risk.encode()).hexdigest()
