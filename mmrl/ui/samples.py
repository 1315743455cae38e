"""The episodes that a report shows: held-out tasks before and after training, and whole groups from its steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmrl.runs import files
from mmrl.runs.changes import PredictionPair, by_kind
from mmrl.runs.folder import PICTURES
from mmrl.runs.pictures import MOST_EPISODES, spread
from mmrl.ui.drawing import Canvas, Drawn, Record, prompt_of
from mmrl.ui.results import Results


@dataclass(frozen=True)
class Sample:
    """A task and some of its episodes, ready to draw."""

    task: Record
    prompt: str
    episodes: list[Drawn]  # before and after training, or a group's from the best down

    @property
    def is_wide(self) -> bool:
        return any(len(own.moments) > 2 or len(own.figures) > 2 for own in self.episodes)

    @property
    def largest_advantage(self) -> float:
        return max(abs(own.record.get("advantage") or 0.0) for own in self.episodes)


Gallery = dict[str, tuple[int, list[Sample]]]  # for each kind of change, the number of tasks and some of them


def examples(run: Results, canvas: Canvas, most: int) -> Gallery:
    with run.optional("The examples"):
        first, last = (_album(run, run.folder.eval_dir(step) / PICTURES) for step in (0, run.shown_step))
        return gallery(canvas, run.changes, first, last, most) if run.changes else {}
    return {}


def gallery(canvas: Canvas, changes: Sequence[PredictionPair], first: Record, last: Record, most: int) -> Gallery:
    """Up to `most` tasks of each kind. `first` and `last` are the two evaluations' albums."""

    def sample(change: PredictionPair) -> Sample:
        (sights,) = last["seen"].get(str(change.after_line), [[]])
        after = canvas.draw(change.after, change.after, sights, last["pictures"])
        if earlier := first["seen"].get(str(change.before_line)):
            before = canvas.draw(change.before, change.before, earlier[0], first["pictures"])
        else:  # both began with the same sight
            before = canvas.draw(change.before, change.before, sights[:1], last["pictures"])
        return Sample(change.after, prompt_of(change.after, sights), [before, after])

    return {kind: (len(own), list(map(sample, own[:most]))) for kind, own in by_kind(changes).items()}


def groups(run: Results, canvas: Canvas, most: int, steps: int) -> dict[int, list[Sample]]:
    """Up to `most` groups of each of some steps, preferring those that have pictures."""
    found: dict[int, list[Sample]] = {}
    rollouts, pictured = run.folder.rollout_files(), run.folder.picture_files()
    rewarded = [row["step"] for row in run.metrics if row["reward"] is not None and row["step"] in rollouts]
    for step in spread([step for step in rewarded if step in pictured] or rewarded, steps):
        with run.optional(f"The rollouts of step {step}"):
            records, album = files.read_json_lines(rollouts[step]), _album(run, pictured.get(step))
            lines = [int(line) for line in album["seen"]] or _useful_first(records)
            if samples := [_group(canvas, records[n], album, n) for n in lines[:most]]:
                found[step] = samples
    return found


def _group(canvas: Canvas, record: Record, album: Mapping[str, Any], line: int) -> Sample:
    seen = dict(enumerate(album["seen"].get(str(line), ())))
    drawn = [
        canvas.draw(record, episode, seen.get(number, []), album["pictures"])
        for number, episode in enumerate(record["episodes"][:MOST_EPISODES])
    ]
    return Sample(record, prompt_of(record, seen.get(0, [])), sorted(drawn, key=lambda own: -own.record["reward"]))


def _useful_first(records: list[dict[str, Any]]) -> list[int]:
    rewards = {line: {own["reward"] for own in record["episodes"]} for line, record in enumerate(records)}
    return sorted(filter(rewards.__getitem__, rewards), key=lambda line: len(rewards[line]) == 1)


def _album(run: Results, path: Path | None) -> Mapping[str, Any]:
    with run.optional("Some pictures"):
        if path and path.is_file():
            album = files.read_json(path)
            return {"pictures": list(album["pictures"]), "seen": dict(album["seen"])}
    return {"pictures": [], "seen": {}}
