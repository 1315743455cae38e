"""Finds the model that `teacher.name` names, and the settings that it runs with. No weight is read."""

from mmrl.config.schema import Config
from mmrl.data.lineage import NONE_USED, UsedRows
from mmrl.errors import InputError
from mmrl.log import log
from mmrl.runs.exported_rows import exported_rows
from mmrl.runs.named_models import NamedModel

_SHARED = ("model.device", "model.dtype", "data.cache_mb", "rollout.temperature", "rollout.min_new_tokens")
_SEEING = ("data.max_pixels", "model.chat_template_kwargs", "video.")  # a trained teacher has its own


def find_teacher(config: Config) -> NamedModel | None:
    try:
        return NamedModel.find(config.teacher.name) if config.teacher.name else None
    except InputError as error:
        raise InputError(f"teacher.name: {error}") from None


def teacher_config(config: Config) -> Config | None:
    """The recipe of the teacher itself, for the run that has this `config`."""
    if (model := find_teacher(config)) is None:
        return None
    kept, teacher = _SHARED + _SEEING * (model.kind == "model"), config.teacher
    own = {f"model.{key}": getattr(teacher, key) for key in ("quantization", "family", "trust_remote_code")}
    own = {key: value for key, value in (own | {"data.max_pixels": teacher.max_pixels}).items() if value}
    return model.config({key: value for key, value in config.flat().items() if key.startswith(kept)} | own)


def teacher_rows(config: Config) -> UsedRows:
    """Those that a run which teaches has used. A student that is tested on them would be flattered."""
    if (model := find_teacher(config)) is None or model.kind == "model":
        return NONE_USED
    if (used := model.folder.used_rows() if model.kind == "run" else exported_rows(model.manifest)) is None:
        log.warning(f"The rows that {model.title} trained on are not known here. Make sure that none is tested on.")
    return used or NONE_USED
