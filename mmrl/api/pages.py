"""The report and the demo, from Python."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mmrl.config.python_call import Given
from mmrl.redaction import redacting_errors
from mmrl.runs.named_models import ModelName
from mmrl.ui.demo import running_demo
from mmrl.ui.report import write_report
from mmrl.user_code import providing


@redacting_errors()
def report(
    runs: str | os.PathLike[str] | Sequence[str | os.PathLike[str]], out: str | os.PathLike[str] | None = None
) -> Path:
    """Write the page of one run, or of several side by side, as `mmrl report` does. Returns its file."""
    paths = [runs] if isinstance(runs, str | os.PathLike) else runs
    return write_report(list(map(Path, paths)), None if out is None else Path(out).expanduser())[0]


@contextmanager
def demo(
    model: ModelName, overrides: Mapping[str, Any] | None = None, *, checkpoint: str | int = "best"
) -> Iterator[str]:
    """Serve the demo within a `with` block, which is given its address. An `env` may be an object."""
    named = (given := Given()).named(overrides)
    with providing(given.functions), running_demo(model, named, checkpoint) as address:
        yield address
