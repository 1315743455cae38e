"""Beyond loopback `mmrl serve` needs a key. These need no vLLM."""

import threading
from types import SimpleNamespace

import pytest
import torch

from mmrl.config.schema import Config
from mmrl.errors import InputError
from mmrl.rollout.vllm import server
from mmrl.rollout.vllm.client import Client
from mmrl.rollout.vllm.messages import PATH, Load
from mmrl.serving.server import Server


@pytest.mark.parametrize("host", ["0.0.0.0", "", "lab-machine"])
def test_a_host_that_others_reach_is_refused_without_a_key(host, monkeypatch):
    monkeypatch.setattr(Server, "server_bind", None)  # so that nothing listens there, whatever happens
    with pytest.raises(InputError, match="Set MMRL_SERVE_KEY"):
        server.serve(Config(), host, 0)


def test_only_a_call_with_the_key_reaches_the_engine(monkeypatch):
    calls, weights = [], {"weight": torch.zeros(4_000_000)}  # more than a socket holds unread
    monkeypatch.setenv("MMRL_SERVE_KEY", "right")
    with Server("127.0.0.1", 0, PATH) as own:
        engine = SimpleNamespace(failure=None, call=lambda message, _: calls.append(message.run) or [])
        threading.Thread(target=own.serve, args=(server.EngineService(engine),), daemon=True).start()
        url = f"http://127.0.0.1:{own.server_port}"
        try:
            Client(url, 60).call(Load(run="right"), weights)
            for key in ("", "wrong"):
                monkeypatch.setenv("MMRL_SERVE_KEY", key)
                with pytest.raises(InputError, match=r"needs its key\. Set MMRL_SERVE_KEY"):
                    Client(url, 60).call(Load(run=key), weights)
        finally:
            own.shutdown()
    assert calls == ["right"]
