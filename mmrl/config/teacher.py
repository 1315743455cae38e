"""The `teacher` section."""

from typing import Literal

from mmrl.config.section import Address, Positive, Rate, Section


class TeacherConfig(Section):
    """The frozen model that `algorithm.distill` learns from."""

    name: str | None = None
    """A run (`RUN` or `RUN:STEP`), an export, a model's folder or its id. It needs the policy's vocabulary."""
    url: Address = None
    """A server that `mmrl serve --teacher` runs. Without one, each rank loads the teacher beside the policy."""
    timeout: Rate = 600.0
    """Seconds to wait for one answer of that server."""
    max_pixels: Positive | None = None
    """Its budget for an image. By default the one that it was trained with, or else `data.max_pixels`."""
    quantization: Literal["4bit"] | None = None
    """As `model.quantization`."""
    family: str | None = None
    """As `model.family`."""
    trust_remote_code: bool = False
    """As `model.trust_remote_code`."""
