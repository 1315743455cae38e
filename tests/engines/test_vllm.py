"""What is refused or retried before an engine answers. These need no vLLM: `with_vllm/launch.py` runs the rest."""

import re
import socket
import threading
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
import torch

from mmrl.config.recipes import load_config
from mmrl.errors import InputError, RunError
from mmrl.models import policy as policy_module
from mmrl.models.device import choose_dtype
from mmrl.models.loading import load_on_meta
from mmrl.models.sizes import GIB
from mmrl.ranks import Ranks
from mmrl.rollout.vllm import launch
from mmrl.rollout.vllm.client import Client
from mmrl.rollout.vllm.memory import Placement, memory_arguments
from mmrl.rollout.vllm.messages import PATH, Load
from mmrl.rollout.vllm.prompts import PromptBuilder
from mmrl.rollout.vllm.weights import LanguageWeights
from mmrl.serving import CONTENT_TYPE, client
from mmrl.serving.server import Server
from tests.support import other_models
from tests.support.policies import configure, make_policy, mixed_prompts
from tests.support.real_shapes import CONFIGS

CALL = Load(run="a"), {}


@pytest.fixture
def pauses(monkeypatch):
    monkeypatch.setattr(client, "time", SimpleNamespace(sleep=(seen := []).append, monotonic=client.time.monotonic))
    return seen


@contextmanager
def answering(status):
    """Something other than `mmrl serve`, such as a proxy before a server that is down."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_error(status)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_retries_are_bounded(pauses):
    with answering(503) as url, pytest.raises(RunError, match=r"failed 5 attempts: status 503.*resumes the run"):
        Client(url, 60).call(*CALL)
    assert pauses == [1, 2, 4, 8]


def test_another_kind_of_server_is_named_at_once(pauses):
    with answering(404) as url, pytest.raises(InputError, match="Start it with `mmrl serve`"):
        Client(url, 60).call(*CALL)
    assert not pauses


def test_the_server_does_not_answer_a_web_page():
    with Server("127.0.0.1", 0, PATH) as own:
        threading.Thread(target=own.handle_request, daemon=True).start()
        with closing(HTTPConnection("127.0.0.1", own.server_port, timeout=60)) as page:
            page.request("POST", PATH, headers={"Content-Type": CONTENT_TYPE, "Origin": "http://localhost"})
            assert page.getresponse().status == 404


def test_a_server_that_hangs_is_waited_for_once(pauses):
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(RunError, match=r"raise vllm\.timeout"):
        Client(f"http://127.0.0.1:{silent.getsockname()[1]}", 0.05).call(*CALL)
    assert not pauses


@pytest.mark.parametrize("words", [("train", "image_qa"), ("serve", "image_qa")], ids=lambda words: words[0])
def test_a_missing_vllm_is_named_with_its_remedy(settings, cli, monkeypatch, words):
    monkeypatch.setattr(launch, "find_spec", lambda name: None)
    result = cli(*words, settings | {"rollout.sampler": "vllm"})
    assert (result.status, "setup.sh gpu" in result.err) == (2, True)


@pytest.mark.parametrize(
    ("overrides", "complaint"),
    [
        ({"vllm.url": "localhost:8000"}, "give an address such as"),
        ({"vllm.url": "http://127.0.0.1:port"}, "vllm.url"),
        ({"vllm.memory": 0.5, "rollout.sampler": "local"}, "does nothing until"),
        ({"vllm.options": {"dtype": "float16"}}, "with dtype, vLLM could not follow"),
        ({"vllm.options": {"quantization": "fp8"}}, "with quantization, vLLM could not follow"),
        ({"vllm.options": {"tensor_parallel_size": 2}}, "is for a server"),
        ({"model.lora_rank": 600}, "takes at most 512"),
    ],
)
def test_settings_that_an_engine_could_not_follow_are_refused(tiny, overrides, complaint):
    def arguments():
        config = configure(tiny(), {"rollout.sampler": "vllm"} | overrides)
        return engine_arguments(config, torch.device("cpu"), torch.float32)

    with pytest.raises(InputError, match=complaint):
        arguments()


@pytest.mark.parametrize(
    ("model", "overrides", "complaint"),
    [
        ("phi3", {}, "not known to run a phi3.*model.family=mmrl:TextFamily"),
        ("llama", {"rollout.min_new_tokens": 2}, "Set rollout.min_new_tokens=0"),
        ("llama", {"model.lora_variant": "dora"}, "(?i)dora"),
    ],
)
def test_a_model_that_it_cannot_sample_is_refused_before_it_loads(
    settings, cli, tmp_path, monkeypatch, model, overrides, complaint
):
    monkeypatch.setattr(policy_module, "load_model", lambda *_, **__: pytest.fail("It was loaded."))
    settings |= {"model.name": str(other_models.build(model, tmp_path / "model")), "rollout.sampler": "vllm"}
    result = cli("train", "image_qa", settings | overrides)
    assert result.status == 2
    assert re.search(complaint, result.err)


# Memory, on a card that only reports its size


def put_card(monkeypatch, size, in_use, reserved=0, capability=(8, 9)):
    """In GiB. `reserved` is the part of what is `in_use` that this process's tensors take."""
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (int((size - in_use) * GIB), size * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: int(reserved * GIB))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)


def engine_arguments(config, device, dtype):
    return launch.engine_arguments(config, load_on_meta(config), Placement(device, dtype, Ranks()))


def sized(overrides=None, device="cuda:0", alone=False, trainer=0):
    """For Qwen3-VL-4B: 8.3 GiB of weights, and 144 KiB of cache a token."""
    config = load_config("image_qa_gpu", {"rollout.sampler": "vllm"} | (overrides or {}))
    model_config = CONFIGS[config.model.name]()
    placement = Placement(torch.device(device), torch.bfloat16, Ranks(), alone, int(trainer * GIB))
    return memory_arguments(config, model_config, placement)


def test_the_cache_holds_a_steps_requests_or_what_the_trainer_will_leave(monkeypatch):
    put_card(monkeypatch, 80, in_use=9, reserved=8.5)
    roomy = sized()
    assert roomy["kv_cache_memory_bytes"] == (8 * 1024 + 64 * (256 + 32)) * (144 << 10)
    assert (roomy["max_num_seqs"], roomy["enable_sleep_mode"], roomy["enable_extensible_kv_cache"]) == (64, True, False)
    assert sized({"tools.use": ["zoom"]})["kv_cache_memory_bytes"] == 64 * (1024 + 256 + 32) * (144 << 10)
    assert "enable_sleep_mode" not in sized({"rollout.staleness": 1})

    put_card(monkeypatch, 24, in_use=9, reserved=8.5)
    now, later = sized(trainer=8), sized(trainer=9.5)
    assert now["gpu_memory_utilization"] == pytest.approx(0.9 - 9 / 24)
    assert now["kv_cache_memory_bytes"] - later["kv_cache_memory_bytes"] == GIB


def test_a_given_share_and_a_servers_are_left_to_vllm(monkeypatch):
    put_card(monkeypatch, 80, in_use=1)
    shared, server = sized({"vllm.memory": 0.3}), sized({"vllm.options": {"tensor_parallel_size": 2}}, "cuda:2", True)
    assert (shared["gpu_memory_utilization"], "kv_cache_memory_bytes" in shared) == (0.3, False)
    assert server == {"gpu_memory_utilization": 0.9, "enable_extensible_kv_cache": False, "device_ids": [2, 3]}


@pytest.mark.parametrize(
    ("card", "overrides", "complaint"),
    [
        (16, {}, r"needs 10\.\d GiB: 8\.3 for its weights.*has 16\.0 GiB, of which the trainer .* leave 7\.0"),
        (24, {"vllm.memory": 0.3}, r"which is 7\.2 GiB\. Its weights and the cache .* take 8\.7"),
        (24, {"vllm.memory": 0.8}, r"which is 19\.2 GiB.*leave 15\.0\. Lower vllm\.memory"),
    ],
)
def test_an_engine_that_cannot_fit_is_refused_with_the_figures(monkeypatch, card, overrides, complaint):
    put_card(monkeypatch, card, in_use=9)
    with pytest.raises(InputError, match=complaint):
        sized(overrides)


def test_a_card_without_bfloat16_takes_float16(tiny, monkeypatch):
    put_card(monkeypatch, 16, in_use=1, capability=(7, 5))
    config, device = configure(tiny(), {"rollout.sampler": "vllm"}), torch.device("cuda:0")
    arguments = partial(engine_arguments, config, device)
    assert arguments(choose_dtype("auto", device, config.model.name))["dtype"] == "float16"
    for dtype, complaint in [(torch.bfloat16, "no bfloat16.*model.dtype=auto"), (torch.float32, "no LoRA in float32")]:
        with pytest.raises(InputError, match=complaint):
            arguments(dtype)
    config = configure(tiny("qwen3_5"), {"rollout.sampler": "vllm", "model.language": "full"})
    with pytest.raises(InputError, match="no linear attention in float32"):
        engine_arguments(config, device, torch.float32)


# What the sampler holds


def test_weights_and_the_tower_are_copied_only_where_they_must_be(tiny):
    policy = make_policy(
        tiny("qwen3_vl"), {"model.dtype": "bfloat16", "model.tower": "full", "model.connector": "full"}
    )
    held = {weight.data_ptr() for weight in policy.model.parameters()}
    for on_host in (False, True):
        (bucket,) = LanguageWeights(policy, on_host).buckets()
        assert {weight.data_ptr() in held for weight in bucket.values()} == {not on_host}

    direct, copied = (PromptBuilder(policy, needs_copy) for needs_copy in (False, True))
    assert direct._vision is policy.vision
    trained = sum(policy.trained[name].nbytes for name in copied._copies)
    assert trained / 2 < sum(weight.nbytes for weight in copied._copies.values()) < 0.52 * trained
    contexts = [policy.renderer.start(mixed_prompts()[0])]
    torch.testing.assert_close(copied.features(contexts), direct.features(contexts), rtol=0, atol=0)
