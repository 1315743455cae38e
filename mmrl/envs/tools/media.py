"""The built-in media tools, which show the policy a part of an image or a video."""

import math
from dataclasses import replace
from typing import Annotated

import PIL.Image
from pydantic import Field

from mmrl.config.video import MOST_FRAMES
from mmrl.envs.tools.definition import Box, Span
from mmrl.errors import InvalidAction
from mmrl.types import Video


def zoom(box: Box, image: PIL.Image.Image) -> PIL.Image.Image:
    """Show a part of the image at its full resolution."""
    x1, y1, x2, y2 = (min(max(value, 0), side) for value, side in zip(box, image.size * 2, strict=True))
    if x2 <= x1 or y2 <= y1:
        raise InvalidAction("The box holds nothing of the image. It needs x1 < x2 and y1 < y2.")
    return image.crop((math.floor(x1), math.floor(y1), math.ceil(x2), math.ceil(y2)))


def frames(span: Span, video: Video, count: Annotated[int, Field(ge=1, le=MOST_FRAMES)] = 4) -> Video:
    """Show frames from a part of the video."""
    first, last = video.span or (0, math.inf)
    if (start := max(span[0], first)) >= (end := min(span[1], last)):
        raise InvalidAction("The span holds nothing of the video. It needs start < end.")
    return replace(video, span=(start, end), frames=count, zoomed=True)
