"""What every rule verifier promises."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmrl.rewards.parsing.formats import STYLES, well_formed
from mmrl.rewards.verifiers import VERIFIERS
from mmrl.rewards.verifiers.inference import infer_verifier
from mmrl.syntax.coordinates import SYNTAXES, write_shapes
from tests.support.shared import shared_data

seeded = settings(derandomize=True, database=None, deadline=None)

BOX, NAN = [10, 20, 30, 40], float("nan")
LABELS = {  # two for each verifier
    "match": ("cat", "dog"),
    "choice": ("B", "C"),
    "set": (["cat", "dog"], ["cat", "hen"]),
    "order": (["cat", "dog"], ["dog", "cat"]),
    "number": (17, 5),
    "relaxed": ("17", "5"),
    "anls": ("cat", "dog"),
    "vqa": (["cat"] * 10, ["dog"] * 10),
    "iou": (BOX, [50, 50, 60, 60]),
    "detection": ([{"label": "cat", "box": BOX}], [{"label": "dog", "box": BOX}]),
    "point": (BOX, [50, 50, 60, 60]),
    "temporal_iou": ([4, 8], [10, 12]),
    "json": ({"total": 17}, {"total": 5}),
}
FRAGMENTS = [
    *["<think>", "</think>", "<answer>", "</answer>", r"\boxed{", r"\frac{", r"\text{", "Answer:", "this one ", "A "],
    *["no", "one hundred ", "1,000", "1+", "1e9", "1, 2", "1:00", "1m", '{"a":', ',"a', "x=1", "<ref>", "**a", "['"],
    *"{}[]()*_`=/.,;-09e \n\r\\",
]
texts = st.text() | st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join)


def test_every_rule_verifier_is_covered_here():
    assert LABELS.keys() == {name for name, verifier in VERIFIERS.items() if verifier.is_rule}


@pytest.mark.parametrize("name", LABELS)
def test_only_one_right_answer_outside_thinking_is_rewarded(name):
    verifier, label = VERIFIERS[name], LABELS[name][0]
    right, wrong = map(verifier.write, LABELS[name])
    for form in ("{}", "<think>{1}</think>\n<answer>{0}</answer>", "{1}?\n\n**Answer:** {0}", r"So \boxed{{{}}}."):
        assert verifier.score(form.format(right, wrong), label) == 1
    for response in ("", f"<think>{right}</think>", f"<answer>{right}</answer><answer>{wrong}</answer>"):
        assert verifier.score(response, label) is None
    for response in (wrong, right[:-1][:1], "NaN", "[NaN, NaN, NaN, NaN]", "1e999", "9" * 100_000, "I do not know."):
        assert not verifier.score(response, label)
    assert (verifier.score(f"{right} or {wrong}", label) or 0) == 0


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        *[(name, answer) for name in LABELS for answer in [None, "", " ", NAN]],
        *[(name, answer) for name in ("match", "anls", "vqa", "relaxed") for answer in [[], ["cat", ""], [["a"]], {}]],
        *[("choice", answer) for answer in ["AB", "cat", 1, ["A"]]],
        *[("number", answer) for answer in ["cat", "1 or 2", "1/0", True, [1], float("inf")]],
        *[("iou", answer) for answer in [[], [1, 2, 3], [5, 5, 2, 9], [0, 0, NAN, 5], [BOX, BOX], [0, 0, True, True]]],
        *[("detection", answer) for answer in ["cat", [{"label": "cat"}], [BOX, [1, 1, 1, 1]], [BOX] * 1001]],
        *[("temporal_iou", answer) for answer in [[8, 4], [4, 4], [-1, 4], BOX, "soon"]],
        *[("json", answer) for answer in [5, "cat", '{"a": ', {"a": 1, "A": 2}, [1] * 2001, "[" * 50_000]],
        ("point", [5, 5]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_unusable_label_is_refused_even_without_a_response(name, answer):
    with pytest.raises(ValueError, match=f"The {name} verifier cannot use the label"):
        VERIFIERS[name].score("", answer)
    with pytest.raises(ValueError, match=f"The {name} verifier cannot use the label"):
        VERIFIERS[name].write(answer)


@pytest.mark.parametrize("folder", ["bccd", "chartqa", "coco_sample", "gmdcsa24", "raccoon", "screenagent", "vqa_rad"])
def test_real_labels_get_full_marks_when_written(folder):
    files = [shared_data(folder) / name for name in ("train.jsonl", "test.jsonl")]
    rows = [json.loads(line) for file in files for line in file.read_bytes().splitlines()]
    assert rows
    for row, inferred in zip(rows, infer_verifier([row["answer"] for row in rows]), strict=True):
        assert inferred == {"point": "iou", "temporal_iou": "match"}.get(row["verifier"], row["verifier"])
        verifier, label = VERIFIERS[row["verifier"]], row["answer"]
        assert bool(verifier.shapes(label)) == verifier.spatial
        for syntax in SYNTAXES if verifier.spatial else ["plain"]:
            assert verifier.score(write_shapes(verifier.write(label), syntax), label) == 1, row
        assert verifier.score(verifier.write(label), label if isinstance(label, str) else json.dumps(label)) == 1


@seeded
@given(texts)
def test_any_response_scores_from_zero_to_one(response):
    for name, (label, _) in LABELS.items():
        assert 0 <= (VERIFIERS[name].score(response, label) or 0) <= 1


scalars = texts | st.booleans() | st.integers() | st.floats() | st.none()


@seeded
@given(scalars | st.lists(st.floats(0, 1e4), min_size=2, max_size=4).map(sorted) | st.lists(scalars, max_size=3))
def test_a_label_is_refused_or_gets_full_marks(label):
    assert infer_verifier([label])[0] in VERIFIERS
    for name in LABELS:
        try:
            written = VERIFIERS[name].write(label)
        except ValueError:
            continue
        assert VERIFIERS[name].score(written, label) == 1 or name == "vqa", name


@pytest.mark.parametrize("fragment", [*FRAGMENTS, "or ", "not ", "1. ", "B. x\n", "first ", "7. Check: 7 = ", ",'a"])
def test_long_texts_do_not_hang(fragment):
    text = fragment * (20_000 // len(fragment))
    start = time.process_time()
    for name in ("match", "choice", "set", "number", "detection", "temporal_iou"):
        VERIFIERS[name].score(text, LABELS[name][0])
    VERIFIERS["match"].score(text, "yes"), VERIFIERS["json"].score(f'["{text}', LABELS["json"][0])
    well_formed(text, STYLES[0])
    assert time.process_time() - start < 3


def test_the_benchmark_reads_every_kind_of_response_without_torch():
    script = Path(__file__).parents[3] / "benchmarks" / "verifiers.py"
    command = [sys.executable, "-X", "importtime", script, "--responses", "80"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    rows = [line.split("|") for line in run.stdout.splitlines() if "`" in line]
    assert {row[1].strip(" `") for row in rows if float(row[3]) > 0.1} == LABELS.keys()
    assert " torch\n" not in run.stderr
