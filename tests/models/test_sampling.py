import json
import shutil

import pytest
import torch
from torch.nn.utils import parameters_to_vector

from mmrl.errors import RunError
from mmrl.models import device, token_head
from mmrl.models.request import Request
from mmrl.models.token_head import LOGITS_AT_ONCE
from mmrl.rollout.sampler import LocalSampler
from mmrl.types import Step
from tests.support.policies import (
    ask,
    make_groups,
    make_policy,
    mixed_prompts,
    relative_error,
    sample,
    steps_of,
)
from tests.support.rows import picture

PROMPT = ask("Colour?", picture())


def favour(policy, tokens, by):
    bias = torch.zeros(len(policy.head.is_stop), device=policy.device)
    bias[list(tokens)] = by
    policy.model.get_output_embeddings().bias = torch.nn.Parameter(bias, requires_grad=False)


def gap(policy, steps):
    sampled = torch.tensor([value for step in steps for value in step.action.log_probs])
    return (policy.log_probs(steps).cpu() - sampled).abs().max().item()


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_5_vl"])
def test_placeholders_are_never_sampled(tiny, family):
    policy = make_policy(tiny(family), {"rollout.max_new_tokens": 8})
    placeholders = policy.family.media_token_ids()
    assert policy.family.image_token_id in placeholders
    favour(policy, placeholders, by=50)
    steps = sample(policy, PROMPT, 8)
    assert not placeholders & {token for step in steps for token in step.action.tokens}
    assert gap(policy, steps) < 2e-5


def test_the_sampler_and_the_trainer_temper_alike(tiny):
    cool, warm = (make_policy(tiny(), {"rollout.temperature": t, "rollout.max_new_tokens": 8}) for t in (0.5, 1))
    steps = sample(cool, PROMPT)
    assert gap(cool, steps) < 5e-5
    assert gap(warm, steps) > 0.1


def test_tokens_are_drawn_as_often_as_their_log_probs_say(tiny):
    policy = make_policy(tiny(), {"rollout.max_new_tokens": 1, "rollout.temperature": 0.3, "rollout.batch_size": 4000})
    actions = [step.action for step in sample(policy, PROMPT, 4000)]
    for token, log_prob in {action.tokens: action.log_probs[0] for action in actions}.items():
        share = sum(action.tokens == token for action in actions) / len(actions)
        assert share == pytest.approx(torch.tensor(log_prob).exp().item(), abs=0.025)


def test_top_p_keeps_the_likeliest_tokens(tiny):
    head = make_policy(tiny(), {"rollout.top_p": 0.7}).head
    shares = torch.tensor([0.05, 0.5, 0.0, 0.3, 0.15])
    head.distribution = lambda hidden, places: shares.log().expand(100, -1)
    tokens, log_probs = head.sample(None, None, torch.linspace(0, 0.999, 100))
    assert tokens.bincount().tolist() == [0, 62, 0, 38]
    torch.testing.assert_close(log_probs, shares.log()[tokens])


def test_the_checkpoints_sampling_defaults_are_ignored(tiny, tmp_path, settings, cli):
    greedy = shutil.copytree(tiny(), tmp_path / "greedy")
    defaults = json.loads((greedy / "generation_config.json").read_text())
    defaults |= {"do_sample": True, "temperature": 1e-6, "top_k": 1, "top_p": 0.001, "repetition_penalty": 1.5}
    (greedy / "generation_config.json").write_text(json.dumps(defaults))
    steps = sample(make_policy(str(greedy), {"rollout.max_new_tokens": 4}), PROMPT, 8)
    assert len({step.action.tokens for step in steps}) == 8
    assert "temperature 1 and top-p 1" in cli("train", "image_qa", settings | {"model.name": str(greedy)}).err


def test_the_second_stop_token_ends_an_answer_and_is_trained_on(tiny):
    policy = make_policy(tiny("qwen2_5_vl"), {"rollout.min_new_tokens": 2, "rollout.max_new_tokens": 3})
    stop = policy.family.processor.tokenizer.pad_token_id
    assert stop != policy.family.processor.tokenizer.eos_token_id
    favour(policy, [stop], by=50)
    steps = sample(policy, PROMPT)
    assert [(step.action.tokens[2:], step.action.cut_off) for step in steps] == [((stop,), False)] * 4
    assert len(policy.log_probs(steps)) == 12


@pytest.mark.parametrize("shared", [True, False])
def test_finished_rows_leave_the_batch_without_changing_the_others(tiny, shared):
    policy = make_policy(tiny("qwen2_5_vl"), {"rollout.max_new_tokens": 6}, shared)
    favour(policy, policy.family.stop_token_ids(), by=4)
    contexts = [policy.renderer.start(prompt) for prompt in (PROMPT, ask("Any colour?"))]
    requests = [Request(contexts[seed // 8], seed) for seed in range(16)]
    together = LocalSampler(policy).sample(requests)
    assert len({len(action.tokens) for action in together}) > 3
    assert {action.cut_off for action in together} == {True, False}
    assert [a.tokens for a in together] == [LocalSampler(policy).sample([r])[0].tokens for r in requests]


@pytest.mark.parametrize(
    ("family", "dtype", "tolerance"),
    [
        ("qwen2_5_vl", "float32", 5e-5),
        ("qwen3_5", "float32", 5e-5),
        ("gemma4", "float32", 5e-5),
        ("smolvlm", "bfloat16", 0.2),
    ],
)
def test_long_answers_outgrow_the_cache_while_others_end(tiny, family, dtype, tolerance):
    policy = make_policy(tiny(family), {"rollout.max_new_tokens": 140, "model.dtype": dtype})
    contexts = [policy.renderer.start(prompt) for prompt in mixed_prompts()]
    requests = [Request(contexts[seed // 7], seed) for seed in range(16)]
    actions = LocalSampler(policy).sample(requests)
    lengths = sorted(len(action.tokens) for action in actions)
    assert lengths[0] < 64
    assert lengths[-1] > 130
    assert gap(policy, [Step(r.context, action) for r, action in zip(requests, actions, strict=True)]) < tolerance


def test_a_model_that_gives_nan_stops_the_run(tiny):
    policy = make_policy(tiny())
    favour(policy, [70], by=torch.nan)
    with pytest.raises(RunError, match="not finite"):
        sample(policy, PROMPT)


@pytest.mark.parametrize("entropies", [False, True])
def test_logits_exist_only_a_chunk_at_a_time(tiny, monkeypatch, entropies):
    vocabulary = 150_000
    policy = make_policy(tiny("qwen2_5_vl", vocab_size=vocabulary))
    steps = steps_of(make_groups(policy, [ask("ab" * 1850)], lengths=(100, 100, 100)))
    assert policy.path.cost(steps) > 4000
    saved, made, real = [], [], torch.nn.functional.linear
    table = policy.model.get_output_embeddings().weight.untyped_storage().data_ptr()

    def linear(states, weight, bias=None):
        made.extend([len(states) * len(weight)] * (weight.untyped_storage().data_ptr() == table))
        return real(states, weight, bias)

    monkeypatch.setattr(torch.nn.functional, "linear", linear)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
        log_probs = policy.score(steps, entropies).log_probs
    assert sum(made) == 300 * vocabulary
    log_probs.sum().backward()
    assert max(made) <= LOGITS_AT_ONCE or policy.device.type == "cuda"
    assert 300 * vocabulary / 4 > LOGITS_AT_ONCE
    assert not [shape for shape in saved if vocabulary in shape]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.05)])
def test_a_frozen_output_layers_gradient_is_autograds(tiny, monkeypatch, dtype, tolerance):
    monkeypatch.setattr(token_head, "SLICE", 3)  # so that some slices hold only banned tokens
    policy = make_policy(tiny(), {"rollout.temperature": 0.6, "rollout.min_new_tokens": 3, "model.dtype": dtype})
    steps = [*sample(policy, PROMPT), Step(policy.renderer.start(PROMPT), policy.renderer.write("a"))]
    found = []
    for entropies in (False, True):  # only autograd knows an entropy's
        log_probs = policy.score(steps, entropies).log_probs
        loss = log_probs @ torch.linspace(-1, 2, len(log_probs), device=policy.device)
        found.append((log_probs, parameters_to_vector(torch.autograd.grad(loss, [*policy.trained.values()]))))
    torch.testing.assert_close(found[0][0], found[1][0])
    assert relative_error(found[0][1], found[1][1]) <= tolerance


def test_an_apple_gpu_is_used_only_if_it_matches_the_cpu(monkeypatch, capsys):
    assert device.matches_cpu(torch.device("cpu"))
    honest = device._probe(torch.device("cpu"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(device, "_probe", lambda _: honest)
    assert device.choose_device("auto").type == "mps"
    monkeypatch.setattr(device, "_probe", lambda on: [t * (1.05 if on.type == "mps" else 1) for t in honest])
    assert device.choose_device("auto").type == "cpu"
    assert "Apple GPU" in capsys.readouterr().err
