"""Keeps a run folder from someone else from running code just by being opened.

A run's settings name the code of its model, rewards, tools and environment, and hosts to contact. Each such risk is
taken only if this user has trained with it, or names it again on the command line.
"""

from collections.abc import Container, Iterable

from mmrl.caches import cache_file, write_note
from mmrl.config.recipes import FROM_PYTHON
from mmrl.config.schema import ModelConfig
from mmrl.errors import InputError
from mmrl.redaction import redact_urls

MODEL_CODE = ("model.family", "model.trust_remote_code")


def own_code(names: Iterable[str]) -> list[str]:
    """The names that would import a user's code."""
    return [name for name in names if ":" in name and not name.startswith(FROM_PYTHON)]


def model_risks(model: ModelConfig) -> dict[str, str]:
    """The code that loading the model would run, by the key that asks for it."""
    risks = {"model.family": f"the family {model.family}"} if model.family else {}
    return risks | ({"model.trust_remote_code": f"the code of {model.name}"} if model.trust_remote_code else {})


def refuse_untrusted_model(model: ModelConfig, named: Container[str]) -> None:
    """Refuses a run's model code, unless it is trusted or its key is among those `named` again."""
    for key, risk in model_risks(model).items():
        if key not in named and not is_trusted(risk):
            word, argument = (model.family, repr(model.family)) if key == "model.family" else ("true", "True")
            raise InputError(
                f"Loading this run would run {risk}, which you have not trained with on this machine. If you trust "
                f"it, add {key}={word}, or in Python load_agent(..., {key.removeprefix('model.')}={argument})."
            )


def trust(risk: str) -> None:
    """Records that this user has trained with a risk, without its URLs' secrets, which a digest would let one guess."""
    write_note("trusted", redact_urls(risk))


def is_trusted(risk: str) -> bool:
    """Whether this user has trained with it. The first release recorded it with its secrets."""
    return any(cache_file("trusted", form).exists() for form in (redact_urls(risk), risk))
