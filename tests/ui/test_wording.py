"""What a report says must agree with the numbers beside it."""

from dataclasses import replace

from mmrl.runs import files
from mmrl.runs.changes import by_kind, paired
from mmrl.runs.records import describe_episode
from mmrl.types import Ending
from mmrl.ui.report import write_report
from tests.ui.made_up import begun, episode, finished, record, task


def compared(*runs):
    path, verdict = write_report([run.path for run in runs], runs[0].path.with_name("page.html"))
    return verdict, path.read_text()


def test_equal_scores_are_level(tmp_path):
    runs = [finished(tmp_path / name, settings={"train.learning_rate": rate}) for name, rate in (("a", 1), ("b", 2))]
    assert compared(*runs)[0].headline == "They are level"


def test_the_key_that_differs_is_named_however_deep(tmp_path):
    def stages(rate):
        return {"stages": [{"steps": 1, "algorithm": "sft", "train": {"learning_rate": rate}}, {}]}

    page = compared(*(finished(tmp_path / own / "run", settings=stages(rate)) for own, rate in (("a", 1), ("b", 2))))[1]
    assert "<code>stages.0.train.learning_rate</code>" in page
    assert "run (learning_rate=2)" in page


def test_runs_with_other_options_of_a_reward_are_not_ranked(tmp_path):
    def rewarded(name, tolerance, after):
        rewards = [{"name": "number", "options": {"tolerance": tolerance, "key": f"secret-{name}"}}]
        return finished(tmp_path / name, after=after, settings={"rewards": rewards})

    verdict, page = compared(rewarded("a", 0.25, (1,) * 20), rewarded("b", 0.5, (0,) * 20))
    assert verdict.headline == "These scores do not compare"
    assert ("rewards.0.options.tolerance" in page, "0.25" in page, "secret-" in page) == (True, True, False)


def test_a_live_run_has_not_failed(tmp_path):
    live = begun(tmp_path / "run-seed1", {"run.seed": 1})
    files.write_json(live.manifest_file, live.manifest() | {"total_steps": 50})
    record(live, 1, [task(0)])
    files.write_text(live.metrics_file, files.json_lines([live.metrics()[0] | {"trained_tokens": 0}]))
    assert str(write_report([live.path])[1]).startswith("It is too early to tell. The run is at step 1 of 50, and no")
    verdict = compared(finished(tmp_path / "run-seed0"), live)[0]
    assert verdict.headline.endswith("of 1 seeds")
    assert verdict.reason.endswith("1 more is unfinished.")


def test_only_what_became_solved_is_fixed():
    def row(number, score, **changes):
        return {"id": number, "score": score, **describe_episode(replace(episode(task(0), score), **changes))}

    before = [row(0, 0), row(1, 0)]
    after = [row(0, 0.25, ending=Ending.FAILURE), row(1, 1, ending=Ending.CUT_OFF, solved=True)]
    kinds = {kind: [change.after["id"] for change in own] for kind, own in by_kind(paired(before, after)).items()}
    assert kinds == {"fixed": [1], "broken": [], "better": [0], "unsolved": []}


def test_a_point_gives_its_steps_own_value(tmp_path):
    run = begun(tmp_path / "run")
    steps = [
        {"step": n, "stage": 1, "reward": n % 2, "useful_groups": 1, "trained_tokens": 1, "seconds": 1}
        for n in range(1, 20)
    ]
    files.write_text(run.metrics_file, files.json_lines(steps))
    assert "<title>Step 19: 1; smoothed over nearby steps: 0.5</title>" in write_report([run.path])[0].read_text()
