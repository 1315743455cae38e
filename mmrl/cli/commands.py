"""The commands. Each imports what it needs when it runs, so that `mmrl --help` is quick."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated, TextIO

import typer

from mmrl.cli import serving, viewing
from mmrl.cli.display import check_report, evaluation_report, run_report
from mmrl.cli.options import CHECKPOINT, AsJson, Overrides, Recipe
from mmrl.errors import Interrupted
from mmrl.log import printable

app = typer.Typer(
    help="Reinforcement fine-tuning of vision-language models. Start with: mmrl train quickstart",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@contextmanager
def _quiet_output() -> Iterator[TextIO]:
    """What a user's reward or a library prints goes to standard error. Yields the real standard output."""
    results = sys.stdout
    with redirect_stdout(sys.stderr):
        yield results


@app.command()
def train(recipe: Recipe, overrides: Overrides = None) -> None:
    """Train a recipe. If its run.dir holds a run, resume it."""
    from mmrl import api
    from mmrl.config.recipes import parse_overrides
    from mmrl.ranks import is_first_process

    try:
        with _quiet_output():
            run = api.train(recipe, parse_overrides(overrides or []))
    except Interrupted as stop:
        raise typer.Exit(128 + stop.signal_number) from None
    if is_first_process():
        print(printable(run_report(run.dir, run.summary)))


@app.command()
def check(
    recipe: Recipe,
    overrides: Overrides = None,
    rollouts: Annotated[bool, typer.Option("--rollouts", help="Also load the model and sample from it.")] = False,
    as_json: AsJson = False,
) -> None:
    """Find what is wrong with a recipe's rows and rewards, without loading any weights."""
    from mmrl import api
    from mmrl.config.recipes import parse_overrides

    with _quiet_output():
        report = api.check(recipe, parse_overrides(overrides or []), rollouts=rollouts)
    print(json.dumps(report) if as_json else printable(check_report(report)))
    if any(problem["level"] == "error" for problem in report["problems"]):
        raise typer.Exit(1)


@app.command()
def score(
    file: Annotated[Path, typer.Argument(help="Rows of response, answer and verifier.")],
    overrides: Overrides = None,
) -> None:
    """Apply verifiers or rewards to saved responses, with no model. Prints one JSON object a row."""
    from mmrl.config.recipes import config_from, parse_overrides
    from mmrl.responses import score_file

    with _quiet_output() as results:
        for row in score_file(file, config_from(parse_overrides(overrides or []))):
            print(json.dumps(row), file=results)


@app.command("eval")
def evaluate(
    target: Annotated[str, typer.Argument(metavar="RUN_OR_RECIPE", help="A run folder, or a recipe.")],
    overrides: Overrides = None,
    checkpoint: Annotated[str | None, CHECKPOINT] = None,
    as_json: AsJson = False,
) -> None:
    """Score a run, or a recipe's untrained model, and save each prediction."""
    from mmrl import api
    from mmrl.config.recipes import parse_overrides

    with _quiet_output():
        result = api.evaluate(target, parse_overrides(overrides or []), checkpoint)
    print(json.dumps(result) if as_json else printable(evaluation_report(result)))


@app.command()
def export(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    out: Annotated[Path, typer.Argument(help="A new folder for the model.")],
    checkpoint: Annotated[str, CHECKPOINT] = "last",
    adapter: Annotated[bool, typer.Option("--adapter", help="Write only what was trained, for PEFT.")] = False,
) -> None:
    """Write a merged model that plain transformers loads and vLLM serves, with a model card."""
    from mmrl.runs.folder import RunFolder

    folder = RunFolder.existing(run)
    step = folder.find_step(checkpoint)

    from mmrl.runs.export import export

    with _quiet_output():
        serve = export(folder, out, step, adapter)
    print(printable(f"Exported step {step} to {out}." + (f" To serve it:\n  {serve}" if serve else "")))


for command in (*viewing.COMMANDS, *serving.COMMANDS):
    app.command()(command)


@app.command()
def recipes(name: Annotated[str | None, typer.Argument(help="A recipe to print.")] = None) -> None:
    """List the shipped recipes, or print one."""
    from mmrl.config.recipes import find_recipe, shipped_recipes
    from mmrl.text_files import read_text

    if name is not None:
        print(printable(read_text(find_recipe(name))), end="")
        return
    for shipped, path in shipped_recipes().items():
        print(f"{shipped:<18}{read_text(path).splitlines()[0].lstrip('# ')}")


@app.command()
def doctor() -> None:
    """Say what works on this machine, and how to get the rest."""
    from mmrl.cli.doctor import examine

    for line in examine():
        print(printable(line), flush=True)
