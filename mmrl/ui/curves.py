"""Which curves a report has, and what each one tells."""

from collections.abc import Iterator

from mmrl.runs.pictures import spread
from mmrl.ui.charts import MOST_POINTS, Chart, Line, curve, points_of
from mmrl.ui.results import Results

MOST_LINES = 6
MAIN = {
    "reward": ("Training reward", "The mean over each step's rollouts."),
    "useful_groups": ("Useful groups", "Only those whose rewards differ can teach."),
    "response_tokens": ("Response length", "Tokens, or a robot's values, an episode."),
    "entropy": ("Entropy", "Near 0, a group's rollouts are all alike."),
    "sft_loss": ("SFT loss", "On the demonstrations."),
    "bradley_terry_loss": ("Bradley-Terry loss", "On a good and a bad response to one row."),
    "dpo_loss": ("DPO loss", "On the preferred responses."),
}
_MORE = {
    "episode_steps": ("Episode length", "Actions an episode."),
    "tool_calls": ("Tool calls", "Calls an episode."),
    "invalid_actions": ("Invalid actions", "Those that could not be carried out."),
    "failed_groups": ("Failed groups", "All wrong, with equal rewards. Only a demonstration can correct them."),
    "cut_off": ("Cut off", "Responses that reached the token limit."),
    "unparsable": ("Unparsable", "Responses with no single answer."),
    "grad_norm": ("Gradient norm", "Before clipping."),
    "past_cap": ("Past the cap", "Tokens too far from their sampler to be corrected."),
    "sampler_gap": ("Sampler gap", "Between the sampler's and the trainer's log-probs."),
    "learning_rate": ("Learning rate", "As scheduled."),
}
_SECONDS = {"seconds": "all", "sampling_seconds": "sampling", "reward_seconds": "rewards", "update_seconds": "update"}
_FAMILIES = {
    "reward/": ("The reward's parts", "Each before its weight."),
    "source/": ("Score by source", "On the training tasks."),
    "tool_calls/": ("Calls by source and tool", "Calls an episode."),
}
SHARES = ("useful_groups", "failed_groups", "invalid_actions", "cut_off", "unparsable")


def curves(run: Results) -> list[Chart]:
    """The run's charts, with the most telling first."""
    return [*_held_out(run), *_of_metrics(run, MAIN), *_of_families(run), *_of_metrics(run, _MORE), *_seconds(run)]


def _held_out(run: Results) -> Iterator[Chart]:
    if len(results := spread(run.evaluations.items(), MOST_POINTS)) > 1:
        points = [(step, result["score"]) for step, result in results]
        band = [(step, result["interval"][0], result["interval"][1]) for step, result in results]
        baseline = run.summary["baseline"] and run.summary["baseline"]["score"]
        line = Line("score", points, band=band, dots=len(points) < 30)
        yield Chart("Held-out score", "With its 95% interval.", [line], run.stage_ends, baseline)
    with run.optional("The validations"):
        validations = run.folder.validations()
        points = [(step, float(result["score"])) for step, result in spread(validations.items(), MOST_POINTS)]
        if validations.keys() - run.evaluations.keys():
            line = Line("score", points, dots=len(points) < 30)
            yield Chart("Validation score", "The best checkpoint is chosen on it.", [line], run.stage_ends)
    with run.optional("The watched scores"):
        watched = spread(run.folder.watched().items(), MOST_POINTS)
        names = list(dict.fromkeys(name for _, result in watched for name in result["by_source"]))[:MOST_LINES]
        scores = [
            [(n, float(own["by_source"][name]["score"])) for n, own in watched if name in own["by_source"]]
            for name in names
        ]
        if len(watched) > 1:
            lines = [Line(name, scores[n], dots=len(watched) < 30, colour=n) for n, name in enumerate(names)]
            yield Chart("Watched scores", "A fall is forgetting.", lines, run.stage_ends)


def _of_metrics(run: Results, named: dict[str, tuple[str, str]]) -> Iterator[Chart]:
    for name, (title, note) in named.items():
        points = points_of(run.lineage, name)
        if any(value for _, value in points) or (points and name in MAIN):
            yield Chart(title, note, [curve(title, points)], run.stage_ends, is_share=name in SHARES)


def _seconds(run: Results) -> Iterator[Chart]:
    if known := [(label, points) for name, label in _SECONDS.items() if (points := points_of(run.lineage, name))]:
        lines = [curve(label, points, n, alone=len(known) == 1) for n, (label, points) in enumerate(known)]
        yield Chart("Seconds a step", "Without evaluation.", lines, run.stage_ends)


def _of_families(run: Results) -> Iterator[Chart]:
    for prefix, (title, note) in _FAMILIES.items():
        names = list(dict.fromkeys(name for row in run.lineage for name in row if name.startswith(prefix)))
        known = [(name, points) for name in names[:MOST_LINES] if (points := points_of(run.lineage, name))]
        if len(known) > 1:
            lines = [curve(name.removeprefix(prefix), own, n, alone=False) for n, (name, own) in enumerate(known)]
            left_out = f" The first {MOST_LINES} of {len(names)}." if len(names) > MOST_LINES else ""
            yield Chart(title, note + left_out, lines, run.stage_ends)
