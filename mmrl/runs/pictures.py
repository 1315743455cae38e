"""Small copies of what the policy saw, kept as JSON. Showing them needs neither the data nor any other file."""

import base64
import io
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from contextlib import suppress
from typing import Any, TypeVar

import PIL.Image

from mmrl.errors import InputError
from mmrl.modalities import modality_of
from mmrl.modalities.image import load_image
from mmrl.redaction import redact
from mmrl.syntax.coordinates import find_shapes
from mmrl.types import Context, Episode, Observation, View
from mmrl.values import as_text

Item = TypeVar("Item")
Sight = dict[str, Any]  # `text` and `frames`, each with the number of a `picture` and perhaps a `time` or a `page`

MOST_EPISODES, MOST_STEPS, MOST_FRAMES = 32, 8, 8  # of a group, an episode and an observation
MOST_TEXT = 2_000
TINY = 96  # a picture with no longer side is kept exactly, and drawn with sharp pixels


class Album:
    """Collects the previews of one file of a run, each picture once, up to a limit on their number and bytes."""

    def __init__(
        self, side: int = 512, steps: int = MOST_STEPS, most_pictures: int = 320, most_bytes: int = 1_500_000
    ) -> None:
        """Shrinks pictures to `side` times their modality's `preview_scale`, and frames to half of it."""
        self.pictures: list[dict[str, Any]] = []
        self._side, self._steps, self._most, self._bytes_left = side, steps, most_pictures, most_bytes
        self._numbers: dict[Hashable, int] = {}

    @property
    def is_full(self) -> bool:
        return self._bytes_left <= 0 or len(self.pictures) >= self._most

    def sights(self, episode: Episode) -> list[Sight | None]:
        """What was new before each step, and after the last. Of a long episode, some are left out."""
        contexts = contexts_of(episode)
        sights: list[Sight | None] = [None] * len(contexts)
        for turn in spread(range(len(contexts)), self._steps):
            sights[turn] = sight = self._sight(contexts[turn], _pages_named(episode))
            if turn < len(episode.task.recording):
                sight["target"] = episode.task.recording[turn].command.target
        if final := episode.final_view:
            shown = [(View(image), f"final/{id(image)}") for image in final.images]
            sights.append({"text": redact(final.text)[:MOST_TEXT], "frames": self._frames(shown[:MOST_FRAMES])})
        return sights

    def _sight(self, context: Context, pages: Set[int]) -> Sight:
        """The context's new text and views. Where there are too many views, those of the `pages` are preferred."""
        shown = [
            (media.view or View(image, media.times[place] if media.times else None), f"{media.key}/{place}")
            for media in context.media[len(context.earlier.media) if context.earlier else 0 :]
            for place, image in enumerate(media.images)
        ]
        named = [place for place, (view, _) in enumerate(shown) if view.page in pages][:MOST_FRAMES]
        others = spread((place for place in range(len(shown)) if place not in named), MOST_FRAMES - len(named))
        frames = self._frames(shown[place] for place in sorted(named + others))
        texts = [turn.text for turn in context.turns[-1:] if isinstance(turn, Observation)]
        return {"text": redact("".join(texts))[:MOST_TEXT], "frames": frames}

    def _frames(self, shown: Iterable[tuple[View, str]]) -> list[dict[str, Any]]:
        return [
            {"picture": number, "time": view.time} | ({"page": view.page, "label": view.label} if view.label else {})
            for view, key in shown
            if (number := self._keep(view, key)) is not None
        ]

    def _keep(self, view: View, digest: str) -> int | None:
        side = int(self._side * (modality_of(view.image).preview_scale if view.time is None else 0.5))
        if (key := (digest, side, view.size)) not in self._numbers and not self.is_full:
            with suppress(InputError):  # a file that has gone since it was shown is no reason to stop a run
                self.pictures.append(_small_copy(load_image(view.image.source), side, view.size))
                self._bytes_left -= len(self.pictures[-1]["webp"])
                self._numbers[key] = len(self.pictures) - 1
        return self._numbers.get(key)


def _pages_named(episode: Episode) -> set[int]:
    texts = (as_text(episode.task.answer), episode.response) if episode.task.spatial else ()
    return {shape.page for text in texts for shape in find_shapes(text) if shape.page is not None}


def album_of(groups: Mapping[int, Sequence[Episode]]) -> dict[str, Any]:
    """The pictures of some groups. `seen` has each episode's sights, by its group's line in the records."""
    album, seen = Album(), {}
    for line, episodes in groups.items():
        if not album.is_full:
            seen[str(line)] = [album.sights(episode) for episode in episodes[:MOST_EPISODES]]
    return {"pictures": album.pictures, "seen": seen}


def contexts_of(episode: Episode) -> list[Context]:
    """The episode's contexts before each step, and after the last."""
    return [*(step.context for step in episode.steps), *filter(None, [episode.last_context])]


def latest_view(context: Context) -> PIL.Image.Image | None:
    """The latest observation's images, side by side."""
    shown = [turn.images for turn in context.turns if isinstance(turn, Observation) and turn.images]
    if not shown:
        return None
    images = [load_image(image.source) for image in shown[-1]]
    joined = PIL.Image.new("RGB", (sum(image.width for image in images), max(image.height for image in images)))
    for index, image in enumerate(images):
        joined.paste(image, (sum(earlier.width for earlier in images[:index]), 0))
    return joined


def _small_copy(image: PIL.Image.Image, side: int, size: tuple[int, int] | None) -> dict[str, Any]:
    """A WebP thumbnail, with the `size` in the user's pixels that boxes refer to: by default, the original's."""
    size, file = size or image.size, io.BytesIO()
    image.thumbnail((side, side))
    image.save(file, "WEBP", lossless=max(size) <= TINY, quality=80, method=0)
    return {"size": size, "webp": base64.b64encode(file.getvalue()).decode()}


def spread(items: Iterable[Item], most: int) -> list[Item]:
    """At most `most` items, evenly spaced from the first to the last."""
    listed = list(items)
    if len(listed) <= most:
        return listed
    return [listed[round(place * (len(listed) - 1) / max(most - 1, 1))] for place in range(most)]
