"""The benchmarks of speed, on tiny models: they run, and they fail where a side did other work."""

from copy import deepcopy
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return import_module


@pytest.mark.slow
def test_turns_counts_each_turns_work(benchmark, tiny, capsys):
    turns = benchmark("turns")
    small = ["--image-size", "64", "--turns", "3", "--group-size", "2", "--response-tokens", "3", "--dtype", "float32"]
    options = turns.parse_options([str(ROOT), "--model", tiny(), *small])
    cases = turns.run_side(ROOT, vars(options))["cases"]
    for case in turns.CASES:
        turns.verify(cases[case], cases[case], case, options)
    own = cases["own"]
    assert own["turns"][0]["tokens_read"] == own["episodes"][0][0][0]
    turns.report(own, own)
    assert "The tower's 5 pictures" in capsys.readouterr().out

    with pytest.raises(turns.BenchmarkError, match=r"encoded \[1, 1, 1\] pictures"):
        turns.verify(own, cases["same"], "own", options)
    short = deepcopy(own)
    short["episodes"][1].pop()
    with pytest.raises(turns.BenchmarkError, match="This mmrl sampled other episodes"):
        turns.verify(own, short, "own", options)
