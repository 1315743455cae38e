"""An export under the real lmms-eval. No test is collected here unless named: it needs constraints/lmms_eval.txt."""

import json
import sys
from pathlib import Path

import datasets

import mmrl
from tests.support.offline import run_offline
from tests.support.rows import picture, read_rows

TASK = """
task: colours
dataset_path: parquet
dataset_kwargs: {data_files: {test: test.parquet}}
test_split: test
output_type: generate_until
doc_to_visual: !function colours.visuals
doc_to_text: prompt
doc_to_target: answer
generation_kwargs: {max_new_tokens: 4}
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]
"""


def test_the_harness_gives_an_export_the_score_that_mmrl_does(settings):
    rows = [
        {"prompt": "Colour?", "image": picture(colour, seed=100 + n), "answer": "red" if n % 5 == 0 else colour}
        for n, colour in enumerate(["red", "blue"] * 10)
    ]
    datasets.Dataset.from_list(rows).to_parquet("test.parquet")
    changes = {"algorithm": "sft", "rewards": ["verifier"], "train.steps": 30, "data.prompt_template": "{prompt} Say."}
    mmrl.export(mmrl.train("image_qa", settings | changes), "export")
    own = mmrl.evaluate("export", {"data.eval": "test.parquet"})

    Path("tasks").mkdir()
    Path("tasks/colours.yaml").write_text(TASK)
    Path("tasks/colours.py").write_text('def visuals(doc):\n    return [doc["image"]]\n')
    model = ["--model", "mmrl", "--model_args", "model=export", "--device", "cpu"]
    task = ["--tasks", "colours", "--include_path", "tasks", "--log_samples", "--output_path", "out"]
    done = run_offline([sys.executable, "-m", "lmms_eval", *model, *task], {"WANDB_MODE": "disabled"})
    found = list(Path("out").rglob("*results.json"))
    assert found, done.stdout[-3000:] + done.stderr[-3000:]
    assert json.loads(found[0].read_text())["results"]["colours"]["exact_match,none"] == own["score"] == 0.9
    samples = read_rows(next(Path("out").rglob("*samples*.jsonl")))
    assert [row["filtered_resps"] for row in samples] == [
        row["response"] for row in read_rows(Path(own["predictions"]))
    ]
