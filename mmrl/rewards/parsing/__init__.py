"""Reads the answer out of a response: lenient about its form, strict about there being only one.

Responses come from a policy in training and can be anything, so everything here takes linear time.
"""

from mmrl.rewards.parsing.commitment import answer_span
from mmrl.rewards.parsing.documents import read_document, read_field, read_json
from mmrl.rewards.parsing.formats import STYLES, well_formed
from mmrl.rewards.parsing.items import read_items, split_items
from mmrl.rewards.parsing.letters import parse_letter, parse_option, read_option
from mmrl.rewards.parsing.numerals import parse_numeral, read_number
from mmrl.rewards.parsing.phrases import normalise, read_phrase
from mmrl.rewards.parsing.shapes import read_box, read_boxes, read_point
from mmrl.rewards.parsing.times import read_interval
from mmrl.rewards.parsing.yes_no import read_yes_no

__all__ = [
    "STYLES",
    "answer_span",
    "normalise",
    "parse_letter",
    "parse_numeral",
    "parse_option",
    "read_box",
    "read_boxes",
    "read_document",
    "read_field",
    "read_interval",
    "read_items",
    "read_json",
    "read_number",
    "read_option",
    "read_phrase",
    "read_point",
    "read_yes_no",
    "split_items",
    "well_formed",
]
