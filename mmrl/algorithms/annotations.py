"""Types that parts name only in annotations.

Reading a recipe imports the parts for their options, and must not wait for torch. So at run time these are `Any`.
"""

from typing import TYPE_CHECKING, Any

__all__ = ["Config", "SamplingContext", "Teacher", "Tensor"]

if TYPE_CHECKING:
    from torch import Tensor

    from mmrl.algorithms.sampling import SamplingContext, Teacher
    from mmrl.config.schema import Config
else:
    Config = SamplingContext = Teacher = Tensor = Any
