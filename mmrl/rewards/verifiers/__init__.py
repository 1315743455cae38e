"""Verifiers compare a response with a label.

A verifier gives a score, or None when the response holds no single answer. A label that it cannot use raises
`ValueError` whatever the response, so bad data is never mistaken for a bad policy.

A score function may name `progress` (the share of training that is done; None outside training) and `prompt`.
With `progress` None it gives its plain benchmark metric, in [0, 1], so that scores before and after compare.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from mmrl.rewards.parsing.shapes import Item
from mmrl.rewards.verifiers import constant, json_fields, judge, numeric, semantic, spatial, symbolic, temporal, text
from mmrl.rewards.verifiers.labels import accepted_texts


@dataclass(frozen=True)
class Verifier:
    """A built-in verifier: its score function, and what the baseline, demonstrations and report need of it."""

    score: Callable[..., Any]  # (response, answer, *, options) -> a score or None
    write: Callable[[Any], str]  # a label as the plain response that scores highest
    success: float = 1.0  # the least score that counts as solved
    spatial: bool = False  # responses hold boxes or points, in pixels
    is_rule: bool = True  # False where it is slow, or needs a model or a server
    search: Callable[[Sequence[Any]], list[str]] | None = None  # for constant responses that beat the commonest label
    shapes: Callable[[Any], list[Item]] = lambda _: []  # the label's boxes

    def guesses(self, labels: Sequence[Any]) -> list[str]:
        """Candidates for the constant response that scores best on these labels."""
        return self.search(labels) if self.search else constant.commonest(self.write, labels)


VERIFIERS: dict[str, Verifier] = {
    "match": Verifier(text.match, partial(text.write_text, "match")),
    "choice": Verifier(text.choice, text.write_choice),
    "set": Verifier(text.same_set, partial(text.write_list, "set")),
    "order": Verifier(text.same_order, partial(text.write_list, "order")),
    "number": Verifier(numeric.number, numeric.write_number),
    "relaxed": Verifier(numeric.relaxed_accuracy, partial(text.write_text, "relaxed")),
    "anls": Verifier(text.anls, partial(text.write_text, "anls"), success=0.8),
    "vqa": Verifier(text.vqa, text.write_vqa, success=0.6),  # of ten annotators, two
    "iou": Verifier(
        spatial.iou,
        spatial.write_box,
        success=0.5,
        spatial=True,
        search=constant.boxes,
        shapes=lambda answer: [spatial.box_label("iou", answer)],
    ),
    "detection": Verifier(
        spatial.detection,
        spatial.write_detections,
        success=0.5,
        spatial=True,
        search=constant.detections,
        shapes=spatial.detection_label,
    ),
    "point": Verifier(
        spatial.point,
        spatial.write_point,
        spatial=True,
        search=constant.points,
        shapes=lambda answer: [spatial.box_label("point", answer)],
    ),
    "temporal_iou": Verifier(temporal.temporal_iou, temporal.write_interval, success=0.5, search=constant.intervals),
    "json": Verifier(json_fields.json_fields, json_fields.write_json, search=constant.documents),
    "math": Verifier(symbolic.math, partial(text.write_text, "math"), is_rule=False),
    "semantic": Verifier(semantic.semantic, partial(text.write_text, "semantic"), success=0.8, is_rule=False),
    "judge": Verifier(judge.judge, lambda answer: accepted_texts("judge", answer)[0], is_rule=False),
}
