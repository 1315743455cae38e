"""The commands that show a run."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from mmrl.cli.options import CHECKPOINT, Overrides
from mmrl.log import printable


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


def demo(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    overrides: Overrides = None,
    checkpoint: Annotated[str, CHECKPOINT] = "last",
) -> None:
    """Try a run's model in your browser, before and after training."""
    from mmrl.config.recipes import parse_overrides
    from mmrl.ui.demo import serve

    serve(run, parse_overrides(overrides or []), checkpoint)


COMMANDS: tuple[Callable[..., None], ...] = (report, demo)
