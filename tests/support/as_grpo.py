"""A pytest plugin under which every run trains by plain GRPO, whatever its recipe says.

    pytest -p tests.support.as_grpo tests/training/test_methods.py

A test of another method that still passes would pass without that method.
"""

import pytest

from mmrl.config.schema import Config


@pytest.fixture(autouse=True)
def _as_grpo(monkeypatch):
    validate = Config.model_validate
    monkeypatch.setattr(Config, "model_validate", lambda keys, **more: validate(keys | {"algorithm": {}}, **more))
