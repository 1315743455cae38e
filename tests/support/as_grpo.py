"""A pytest plugin under which every run trains by plain GRPO, whatever its recipe says.

    pytest -p tests.support.as_grpo tests/training/test_methods.py

A test of another method that still passes would pass without that method.
"""

import pytest

from mmrl.config.algorithm import AlgorithmConfig


@pytest.fixture(autouse=True)
def _as_grpo(monkeypatch):
    plain = AlgorithmConfig.model_validate({})
    parts = plain.load({})
    monkeypatch.setattr(AlgorithmConfig, "parts", property(lambda _: parts))
    monkeypatch.setattr(AlgorithmConfig, "is_rl", True)
    monkeypatch.setattr("mmrl.algorithms.algorithm.Algorithm.__init__", _with_algorithm(plain))


def _with_algorithm(plain):
    from mmrl.algorithms.algorithm import Algorithm

    start = Algorithm.__init__
    return lambda self, config, context=None: start(self, config.model_copy(update={"algorithm": plain}), context)
