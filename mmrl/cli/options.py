"""Arguments that several commands take."""

from typing import Annotated

import typer

Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[key=value]...", help="Recipe keys to change. Each value is YAML."),
]
Recipe = Annotated[str, typer.Argument(help="A shipped recipe's name, or a YAML file.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
CHECKPOINT = typer.Option("--checkpoint", metavar="best|last|N", help="Which checkpoint of the run.")
