"""What a report says, mostly on runs that no model made."""

import json
import re
import subprocess
import sys
from html import unescape

import pytest
from scipy.stats import ttest_ind

import mmrl
from mmrl.cli.display import run_report
from mmrl.runs import files
from mmrl.runs.statistics import welch_interval
from mmrl.runs.verdict import describe_baseline
from mmrl.ui import report
from mmrl.ui.charts import Axis
from mmrl.ui.report import write_report
from tests.support.rows import picture, read_rows, write_rows
from tests.ui.made_up import begun, evaluate, finished, record, task


def page_of(*folders, out=None):
    return write_report([folder.path for folder in folders], out)[0].read_text(encoding="utf-8")


def words(page):
    return " ".join(unescape(re.sub(r"<style>.*?</style>|<[^>]*>", " ", page, flags=re.S)).split())


@pytest.mark.parametrize(
    ("scores", "headline"),
    [
        ({}, "It learned."),
        ({"blind": 0.8}, "It may only have learned to guess."),
        ({"after": (1,) + (0,) * 19}, "No clear change."),
        ({"before": (1,) * 20, "after": (0, 1) * 10}, "It got worse."),
        ({"before": (0,), "after": (1,)}, "Whether it learned is unknown."),
    ],
)
def test_the_report_opens_with_the_terminals_verdict(tmp_path, scores, headline):
    folder = finished(tmp_path / "run", **scores)
    printed = run_report(folder.path, files.read_json(folder.summary_file))
    (verdict,) = (line for line in printed.splitlines() if line.startswith(headline))
    assert f"Settings {verdict}" in words(page_of(folder))
    assert " report " in printed
    assert " demo " in printed


def test_a_paired_interval_stays_within_what_scores_can_change(tmp_path):
    assert "+0.900 (paired 95% interval +0.756 to +1.000)" in page_of(finished(tmp_path))


def test_a_script_is_not_called_an_answer():
    assert describe_baseline({"response": "the same 8 moves", "is_script": True}) == "always doing the same 8 moves"


def test_it_counts_what_was_fixed_and_broken_and_shows_advantages(tmp_path):
    shown = words(page_of(finished(tmp_path, before=(0, 0, 0, 1, 1, 0), after=(1, 1, 1, 0, 1, 0))))
    assert re.findall(r"(Fixed|Broke|Still wrong) (\d+)", shown) == [
        ("Fixed", "3"),
        ("Broke", "1"),
        ("Still wrong", "1"),
    ]
    assert "red ✓ 1 verifier 1 +1.00 red ✗ 0 verifier 0 -1.00" in shown


def test_a_run_gets_a_report_at_any_point_and_after_a_move(tmp_path):
    folder = begun(tmp_path / "run", {"data.train": str(tmp_path / "gone.jsonl")})
    assert "No step has been trained yet" in page_of(folder)
    record(folder, 1, [task(0)])
    assert "It is too early to tell" in page_of(folder)
    evaluate(folder, 0, [0] * 9)
    evaluate(folder, 1, [1] * 8 + [0])
    with folder.metrics_file.open("a") as file:
        file.write('{"step": 2, "rew')
    moved = write_report([folder.path.rename(tmp_path / "moved")])[0]
    assert moved == tmp_path / "moved/report.html"
    assert all(text in moved.read_text("utf-8") for text in ("It is improving", "Unfinished", "data:image/webp"))


def test_warnings_come_once_each_and_are_rewound_with_the_metrics(tmp_path):
    folder = finished(tmp_path)
    for step, kind in [(1, "flat"), (1, "flat"), (2, "gap")]:
        files.append_line(folder.warnings_file, {"step": step, "kind": kind, "message": f"Mend the {kind}."})
    assert re.findall(r"Mend the (\w+)", page_of(folder)) == ["flat", "gap"]
    folder.rewind(1)
    assert re.findall(r"Mend the (\w+)", page_of(folder)) == ["flat"]


def test_records_cannot_bring_in_markup_files_code_or_passwords(tmp_path):
    markup = '"><script>alert(1)</script>'
    picture().save(tmp_path / "secret.png")
    (tmp_path / "reward.py").write_text("raise SystemExit('ran')")
    rewards = [{"name": f"{tmp_path}/reward.py:own", "options": {"key": "hunter2"}}]
    folder = finished(tmp_path / "<script>", settings={"rewards": rewards, "data.system_prompt": markup})
    record(folder, 2, [task(0, markup)], markup + "\ud800")
    (group,) = read_rows(rollouts := folder.rollout_files()[2])
    write_rows(rollouts, [group | {"images": [str(tmp_path / "secret.png")], "answer": markup, "row": markup}])
    album = files.read_json(folder.picture_files()[2])
    album["pictures"][0]["webp"] = markup
    files.write_json(folder.picture_files()[2], album)
    page = page_of(folder)
    assert words(page).count(markup) == 6
    assert not re.search(r"<script|hunter2|secret\.png", page)
    assert all(link.startswith(("#", "data:")) for link in re.findall(r'(?:href|src)="([^"]*)', page))


@pytest.mark.parametrize("file", ["pictures/step_000001.json", "rollouts/step_000001.jsonl", "warnings.jsonl"])
@pytest.mark.parametrize("content", ["{torn\n", "[1]\n"])
def test_a_damaged_record_costs_only_its_own_part(tmp_path, file, content):
    folder = finished(tmp_path)
    (tmp_path / file).write_text(content)
    assert re.search(r"It learned\..*could not be read.*Fixed 18", words(page_of(folder)))


def test_mistakes_are_refused_by_name(cli, tmp_path):
    assert "is not a run folder" in cli("report", tmp_path).err
    folder = finished(tmp_path)
    assert "ends in .html" in cli("report", tmp_path, "--out", folder.config_file).err
    assert "at most 64 runs" in cli("report", *(tmp_path / str(number) for number in range(65))).err
    folder.summary_file.write_text("{}")
    status, _, error = cli("report", tmp_path)
    assert (status, "the entry 'steps' is missing" in error) == (2, True)


def test_the_command_needs_no_torch(tmp_path):
    finished(tmp_path)
    program = "import sys; sys.modules['torch'] = sys.modules['gradio'] = None; from mmrl.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", program, "report", tmp_path], capture_output=True, text=True)
    assert done.stdout.startswith("It learned."), done.stderr


def test_a_long_run_keeps_few_pictures_and_a_resumed_one_the_same(tmp_path):
    def pictures(folder):
        return {step: path.read_bytes() for step, path in folder.picture_files().items()}

    straight, resumed, tasks = begun(tmp_path / "a"), begun(tmp_path / "b"), [task(number) for number in range(5)]
    for step in range(3, 32):
        record(straight, step, tasks)
    for step in [*range(3, 29), None, *range(11, 32)]:
        record(resumed, step, tasks) if step else resumed.rewind(10)
    assert list(pictures(straight)) == list(range(3, 32, 4))
    assert len(json.loads(pictures(straight)[3])["pictures"]) == 3
    assert pictures(resumed) == pictures(straight)


def test_the_size_is_bounded(tmp_path, monkeypatch):
    folder = finished(tmp_path)
    for step in range(2, 5):
        record(folder, step, [task(3 * step + own, "<" * 50_000, (600, 600)) for own in range(3)], "&" * 50_000)
    whole = page_of(folder)
    assert len(whole) < 1_500_000
    monkeypatch.setattr(report, "MOST_BYTES", len(whole) // 2)
    assert len((page := page_of(folder)).encode()) <= report.MOST_BYTES
    assert "Some episodes are left out" in page
    assert "Some episodes are left out" not in whole


def test_runs_are_compared_over_their_seeds(tmp_path):
    def run(name, seed, right, rate, **options):
        settings, after = {"run.seed": seed, "train.learning_rate": rate}, (1,) * right + (0,) * (20 - right)
        return finished(tmp_path / f"{name}-seed{seed}", after=after, settings=settings, **options)

    def compared(*folders):
        return words(page_of(*folders, out=tmp_path / "all.html"))

    fast = [run("fast", seed, right, 0.01) for seed, right in enumerate([17, 18, 19])]
    slow = [run("slow", seed, right, 0.001) for seed, right in enumerate([1, 11, 10, 2])]
    shown = compared(*slow, *fast)
    assert all(text in shown for text in ("fast is best", "0.900 ± 0.050", "train.learning_rate 0.001 0.01"))
    assert "No setup is clearly best" in compared(*fast[:2], *slow[:2])
    assert "too few seeds" in compared(fast[0], slow[0])
    assert "It learned on 2 of 4 seeds" in compared(*slow)
    assert "do not compare" in compared(*fast, run("other", 0, 20, 0.01, rows="others"))
    assert "nothing to compare yet" in compared(fast[0], begun(tmp_path / "new"))


def test_seeds_of_a_robot_are_one_setup_though_each_records_its_own_expert(reach, tmp_path):
    seeds = [reach | {"run.seed": n, "run.dir": tmp_path / f"reach-seed{n}", "eval.limit": 2} for n in range(2)]
    runs = [mmrl.train("robot_reach", own | {"data.eval": [{"seed": 98}, {"seed": 99}]}).dir for own in seeds]
    assert "of 2 seeds" in words(write_report(runs, tmp_path / "both.html")[0].read_text(encoding="utf-8"))


def test_the_interval_over_seeds_is_welchs():
    first, second = [0.8, 0.9, 0.85, 0.7], [0.3, 0.6]
    assert welch_interval(first, second) == pytest.approx(
        ttest_ind(first, second, equal_var=False).confidence_interval()
    )


@pytest.mark.parametrize("values", [[0, 0], [0, 1], [-3, 0], [0, 3e-7], [0, 123456], [5, 5]])
def test_an_axis_has_a_few_ticks_and_holds_its_values(values):
    axis = Axis.around(values)
    assert 2 <= len(axis.ticks) <= 7
    assert all(-1e-9 <= axis.share(value) <= 1 + 1e-9 for value in values)
