"""A judge behind an OpenAI-compatible endpoint, which is sent every view of a medium as an `image_url` part."""

import base64
import io
import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from mmrl.config.schema import Config
from mmrl.modalities import modality_of
from mmrl.modalities.base import Budget
from mmrl.modalities.image import image_size, load_image
from mmrl.rewards.chat_client import ChatClient
from mmrl.rewards.functions import CONCURRENCY, Failure, gathered
from mmrl.rewards.judging.prompts import INSTRUCTIONS, Query
from mmrl.types import Image, Part, Text

_PICTURE_PIXELS, _FRAME_PIXELS = 1024**2, 448**2
_PIXELS_A_TOKEN = 28**2  # as in Qwen2.5-VL. The server's own count is unknown
Content = list[dict[str, Any]]


class RemoteJudge:
    """Gives each query's one written verdict the probability 1. `config` sets the sizes of pictures and clips."""

    def __init__(self, client: ChatClient, config: Config) -> None:
        pixels = config.data.max_pixels or _PICTURE_PIXELS
        self._client = client
        self._budget = Budget(config, pixels, config.video.max_pixels or min(pixels, _FRAME_PIXELS), 1, _frame_tokens)

    def ask(self, queries: Sequence[Query]) -> list[Sequence[float] | Failure]:
        content = lru_cache(4 * CONCURRENCY)(self._content)  # a group's media are encoded once
        return gathered([self._ask(query, content) for query in queries])

    def fingerprint(self) -> None:
        return None

    async def _ask(self, query: Query, content: Callable[[Part], Content]) -> list[float]:
        parts = [own for part in query.prompt.parts for own in content(part)]
        case = parts if query.prompt.media else query.prompt.text  # servers of text models may take no parts
        given = await self._client.verdict(INSTRUCTIONS, case, query.verdicts)
        return [0.0 if verdict == given else -math.inf for verdict in query.verdicts]

    def _content(self, part: Part) -> Content:
        if isinstance(part, Text):
            return [{"type": "text", "text": part.text}]
        content: Content = []
        for view in modality_of(part).views(part, self._budget):
            caption = view.label if view.time is None else f"At {view.time:.1f} s"
            content += [{"type": "text", "text": f"{caption}: "}] if caption else []
            content.append({"type": "image_url", "image_url": {"url": _data_uri(view.image, self._budget.max_pixels)}})
        return content


def _frame_tokens(frame: Image, limit: int | None) -> int:
    """The frame has been shrunk to its `limit` already."""
    return math.ceil(math.prod(image_size(frame.source)) / _PIXELS_A_TOKEN)


def _data_uri(image: Image, max_pixels: int) -> str:
    picture, file = load_image(image.source), io.BytesIO()
    scale = math.sqrt(max_pixels / math.prod(picture.size))
    picture.thumbnail((max(1, picture.width * scale), max(1, picture.height * scale)))
    picture.save(file, "JPEG", quality=92, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
