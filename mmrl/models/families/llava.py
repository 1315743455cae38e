"""LLaVA 1.5: one input size, and boxes from 0 to 1."""

from mmrl.models.families.base import Family


class Llava(Family):
    """LLaVA 1.5, in transformers' own layout."""

    coordinates = 1
    max_ratio = 1  # its processor crops to the central square, which would hide the sides of any other shape
