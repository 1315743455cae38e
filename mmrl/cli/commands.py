"""The commands. Each imports what it needs when it runs, so that `mmrl --help` is quick.

Each sends what a user's reward or a library prints to standard error, so that standard output holds only results.
"""

import json
import signal
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Annotated, Any

import typer

import mmrl
from mmrl.cli.display import check_report, evaluation_report, run_report
from mmrl.errors import Interrupted
from mmrl.log import printable

Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[key=value]...", help="Recipe keys to change. Each value is YAML."),
]
Recipe = Annotated[str, typer.Argument(help="A shipped recipe's name, or a YAML file.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
CHECKPOINT = typer.Option(
    "--checkpoint", metavar="best|last|N", help="By default the best on validation tasks, or else the last."
)

app = typer.Typer(
    help="Reinforcement fine-tuning of vision-language models. Start with: mmrl train quickstart",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _parsed(overrides: list[str] | None) -> dict[str, Any]:
    from mmrl.config.recipes import parse_overrides

    return parse_overrides(overrides or [])


@app.command()
def train(recipe: Recipe, overrides: Overrides = None) -> None:
    """Train a recipe. If its run.dir holds a run, resume it."""
    from mmrl.ranks import Ranks

    try:
        with redirect_stdout(sys.stderr):
            run = mmrl.train(recipe, _parsed(overrides))
    except Interrupted as stop:
        raise typer.Exit(128 + stop.signal_number) from None
    if Ranks.from_launcher().is_first:
        print(printable(run_report(run.dir, run.summary)))


@app.command()
def check(
    recipe: Recipe,
    overrides: Overrides = None,
    rollouts: Annotated[bool, typer.Option("--rollouts", help="Also load the model and sample from it.")] = False,
    as_json: AsJson = False,
) -> None:
    """Find what is wrong with a recipe's rows and rewards, without loading any weights."""
    with redirect_stdout(sys.stderr):
        report = mmrl.check(recipe, _parsed(overrides), rollouts=rollouts)
    print(json.dumps(report) if as_json else printable(check_report(report)))
    if any(problem["level"] == "error" for problem in report["problems"]):
        raise typer.Exit(1)


@app.command()
def plan(
    recipe: Recipe,
    gpu_memory: Annotated[float, typer.Option(metavar="GB", help="The memory of one card, such as 24.")],
    overrides: Overrides = None,
    gpus: Annotated[int, typer.Option(metavar="N", help="The ranks that train, each on a card of its own.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Say whether a recipe fits a GPU, and what would fit a smaller one. It needs no weights, data or GPU."""
    with redirect_stdout(sys.stderr):
        report = mmrl.plan(recipe, _parsed(overrides), gpu_memory=gpu_memory, gpus=gpus)

    from mmrl.planning.report import as_text

    print(json.dumps(report) if as_json else printable(as_text(report)))


@app.command()
def score(
    file: Annotated[Path, typer.Argument(help="Rows of response, answer and verifier.")],
    overrides: Overrides = None,
) -> None:
    """Apply verifiers or rewards to saved responses, with no model. Prints one JSON object a row."""
    from mmrl.config.recipes import config_from
    from mmrl.responses import score_file

    results = sys.stdout
    with redirect_stdout(sys.stderr):
        for row in score_file(file, config_from(_parsed(overrides))):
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

    with redirect_stdout(sys.stderr):
        result = api.evaluate(target, _parsed(overrides), checkpoint)
    print(json.dumps(result) if as_json else printable(evaluation_report(result)))


@app.command()
def export(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    out: Annotated[Path, typer.Argument(help="A new or empty folder for the model.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[model.name=FOLDER]", help="Where the base model is, if it moved.")
    ] = None,
    checkpoint: Annotated[str, CHECKPOINT] = "best",
    adapter: Annotated[bool, typer.Option("--adapter", help="Write only what was trained, for PEFT.")] = False,
    dtype: Annotated[
        str | None,
        typer.Option(
            "--dtype",
            metavar="float32|bfloat16|float16",
            help="By default float32. LoRA layers whose update would round away are kept unmerged.",
        ),
    ] = None,
) -> None:
    """Write a merged model that plain transformers loads and vLLM serves, with a model card."""
    from mmrl.runs.folder import RunFolder
    from mmrl.runs.selection import step_to_use

    folder = RunFolder.existing(run)
    step = step_to_use(folder, checkpoint)

    from mmrl.runs.export import export

    with redirect_stdout(sys.stderr):
        serve = export(folder, out, step, adapter, _parsed(overrides), dtype)
    print(printable(f"Exported step {step} to {out}." + (f" To serve it:\n  {serve}" if serve else "")))


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="A run folder, or several to compare.")],
    out: Annotated[
        Path | None, typer.Option("--out", help="By default RUN/report.html, or comparison.html for several.")
    ] = None,
) -> None:
    """Write one HTML file that says whether a run learned, and shows how."""
    from mmrl.ui.report import write_report

    path, verdict = write_report(runs, out)
    print(printable(f"{verdict}\nThe report is {path}"))


@app.command()
def demo(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    overrides: Overrides = None,
    checkpoint: Annotated[str, CHECKPOINT] = "best",
) -> None:
    """Try a run's model in your browser, before and after training."""
    from mmrl.ui.demo import serve

    serve(run, _parsed(overrides), checkpoint)


@app.command()
def serve(
    recipe: Recipe,
    overrides: Overrides = None,
    host: Annotated[str, typer.Option(help="Beyond loopback, it needs a key in MMRL_SERVE_KEY.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
) -> None:
    """Start a vLLM server for a recipe's rollouts. Train with rollout.sampler=vllm and its address as vllm.url."""
    from mmrl.config.recipes import load_config

    config = load_config(recipe, _parsed(overrides) | {"rollout.sampler": "vllm"})

    from mmrl.rollout.vllm import server

    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            server.serve(config, host, port)
    finally:
        signal.signal(signal.SIGTERM, previous)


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
