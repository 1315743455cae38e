"""Contexts whose pictures or prompt differ from those that a rollout saw, for methods that compare the two."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import takewhile
from typing import TYPE_CHECKING

import PIL.Image

from mmrl.modalities.image import content_digest, load_image, png_bytes
from mmrl.seeds import derive_seed
from mmrl.types import Action, Context, Image, ImageSource, Media, Observation, Task, Text, Tool, Turn

if TYPE_CHECKING:
    from mmrl.models.renderer import PromptRenderer

Change = Callable[[PIL.Image.Image], PIL.Image.Image]


@dataclass(frozen=True, eq=False)
class Altered:
    """A changed picture, made when it is needed. The `label` tells this change from any other."""

    source: ImageSource
    label: str
    change: Change

    @property
    def digest(self) -> str:
        return hashlib.sha256(f"{content_digest(self.source)} {self.label}".encode()).hexdigest()

    def read_bytes(self) -> bytes:
        return png_bytes(self.change(load_image(self.source)))


def with_altered_pictures(seed: int, change: Callable[..., PIL.Image.Image]) -> Callable[[Context], Context]:
    """Gives a context whose pictures are changed but keep their size. What contexts shared, their copies share.

    `change` takes a picture, and a `seed` of that picture's own.
    """

    def altered(media: Media) -> Media:
        seeds = (derive_seed(seed, media.key, number) for number in range(len(media.images)))
        pairs = zip(media.images, seeds, strict=True)
        first, *later = (Image(Altered(image.source, str(own), partial(change, seed=own))) for image, own in pairs)
        key = hashlib.sha256(f"{media.key} {seed}".encode()).hexdigest()  # so that no cache confuses the two
        return replace(media, image=first, key=key, later=tuple(later))

    @cache
    def copy(context: Context) -> Context:
        earlier = context.earlier and copy(context.earlier)
        return replace(context, media=tuple(map(altered, context.media)), earlier=earlier)

    return copy


def rendering_again(renderer: "PromptRenderer") -> Callable[[Task, Context, str], Context]:
    """Gives a task's context as this renderer writes it, with any text added to the prompt.

    Equal turns give the same object, so a group's prompt is still read once.
    """

    @cache
    def rendered(task: Task, turns: tuple[Turn, ...], tools: tuple[Tool, ...], added: str) -> Context:
        seen = [*takewhile(lambda turn: isinstance(turn, Observation), reversed(turns))][::-1]
        *history, prompt = observations = [turn for turn in seen if isinstance(turn, Observation)]
        if (earlier := turns[: -len(seen)]) and isinstance(action := earlier[-1], Action):
            return renderer.extend(rendered(task, earlier[:-1], tools, added), action, *observations)
        prompt = replace(prompt, parts=(*prompt.parts, Text(added))) if added else prompt
        return renderer.start(*history, prompt, spatial=task.spatial, tools=tools, reply_start=task.reply_start)

    return lambda task, context, added: rendered(task, context.turns, context.tools, added)
