"""A plain reward with named parts, which add up and are logged apart.

mmrl train image_qa data.train=rows.jsonl 'rewards=[verifier, rewards/short_and_right.py:short_and_right]'
"""

import re

import mmrl


@mmrl.reward
def short_and_right(response: str, answer: object, most_characters: int = 40) -> dict[str, float]:
    """The whole response must be the label: a substring test would reward listing every possible answer."""
    right = words(response) == words(str(answer))
    return {"right": float(right), "short": 0.1 * (right and len(response) <= most_characters)}


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())
