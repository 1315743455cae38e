import re
from pathlib import Path

import mmrl
from tests.support.public import GIVEN, public_names

PINNED = Path(__file__).with_name("public_names.txt").read_text().splitlines()
MANUAL = Path(__file__).parents[1] / "docs"


def test_nothing_that_users_rely_on_has_changed():
    assert not set(PINNED) - set(public_names()), "Programs use these. Keep them working as they are."


def test_nothing_becomes_public_by_accident():
    assert not set(public_names()) - set(PINNED), "Add these to public_names.txt, if they are to stay for good."


def test_the_manual_lists_the_python_names():
    text = "".join((MANUAL / page).read_text() for page in ("api.md", "algorithms.md"))
    listed = set(re.findall(r"[`.](\w+)[`(]", text))
    assert {*mmrl.__all__, *" ".join(GIVEN.values()).split()} <= listed
