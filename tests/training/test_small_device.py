"""Training with little memory: batches that shrink and grow back, and 4-bit weights."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import mmrl
from mmrl.config.recipes import config_from
from mmrl.errors import InputError, RunError
from mmrl.models.language_policy import LanguagePolicy
from mmrl.models.memory import BatchLimits
from mmrl.models.request import Request
from mmrl.rollout.sampler import LocalSampler
from mmrl.runs.folder import RunFolder
from mmrl.runs.policies import open_policy
from tests.support import DEVICE
from tests.support.policies import ask, gradient, make_groups, make_policy, mixed_prompts, relative_error, steps_of
from tests.support.runs import metrics


def limit(monkeypatch, method, fits):
    """The failure comes after the work, so that a pass leaves something to be discarded."""
    real = getattr(LanguagePolicy, method)

    def with_little_memory(policy, batch, *rest):
        result = real(policy, batch, *rest)
        if not fits(policy, batch, *rest):
            raise torch.OutOfMemoryError("out of memory")
        return result

    monkeypatch.setattr(LanguagePolicy, method, with_little_memory)


def test_a_micro_batch_halves_itself_without_changing_the_update(tiny, monkeypatch, capsys):
    policy = make_policy(tiny())
    groups = make_groups(policy)
    expected, stats = gradient(policy, groups)
    largest = policy.cost(steps_of(groups[-1:]))
    limit(monkeypatch, "score", lambda policy, steps, *_: policy.cost(steps) < largest)  # the groups before it succeed
    found, halved = gradient(policy, groups, {"train.micro_batch_tokens": largest})
    assert relative_error(found, expected) < 1e-5
    assert (halved.trained_tokens, len(halved.sampler_gaps)) == (stats.trained_tokens, len(stats.sampler_gaps))
    assert f"train.micro_batch_tokens to {largest // 2}" in capsys.readouterr().err


def test_a_run_with_little_memory_samples_and_learns_the_same(settings, monkeypatch, tmp_path):
    roomy = mmrl.train("image_qa", settings | {"run.dir": tmp_path / "roomy", "train.steps": 1})
    limit(monkeypatch, "score", lambda policy, steps, *_: len(steps) <= 3)
    limit(monkeypatch, "generate", lambda policy, requests, capacity, *_: capacity.rows <= 3)
    tight = mmrl.train("image_qa", settings | {"train.steps": 1})
    for key in ("reward", "trained_tokens", "grad_norm"):
        assert metrics(tight.dir)[0][key] == pytest.approx(metrics(roomy.dir)[0][key], rel=1e-4)


def batches_by_round(monkeypatch, policy, requests, rounds, fits, **options):
    """For each round, the rows of every batch that was tried, negative where it did not fit."""
    tried, sampler = [], LocalSampler(policy, **options)
    known = dict(zip((request.seed for request in requests), sampler.sample(requests), strict=True))

    def generate(policy, requests, capacity, *_):
        tried[-1].append(capacity.rows if fits(len(tried), capacity.rows) else -capacity.rows)
        if tried[-1][-1] < 0:
            raise torch.OutOfMemoryError("out of memory")
        return [known[request.seed] for request in requests]

    with monkeypatch.context() as patch:
        patch.setattr(LanguagePolicy, "generate", generate)
        for _ in range(rounds):
            tried.append([])
            assert sampler.sample(requests) == list(known.values())
    return tried


@pytest.fixture
def grouped(tiny):
    """A policy, and its requests for four groups of eight."""
    policy = make_policy(tiny(), {"rollout.max_new_tokens": 2})
    contexts = [policy.renderer.start(ask(f"What is {number}?")) for number in range(4)]
    return policy, [Request(context, 8 * n + member) for n, context in enumerate(contexts) for member in range(8)]


def test_sampling_grows_back_after_a_passing_lack_of_memory(grouped, monkeypatch):
    tried = batches_by_round(monkeypatch, *grouped, 9, lambda number, rows: number > 1 or rows == 1)
    assert (tried[0][0], set(tried[1]), tried[-1]) == (-32, {1}, [32])


def test_a_lasting_lack_of_memory_fails_ever_more_rarely(grouped, monkeypatch):
    tried = batches_by_round(monkeypatch, *grouped, 70, lambda _, rows: rows <= 20)
    failures = [number for number, batches in enumerate(tried, 1) if min(batches) < 0]
    assert failures == [1, 4, 9, 18, 35, 68]
    assert min(batches[-1] for batches in tried) >= 16


def test_the_limit_counts_tokens_so_that_shared_prompts_fit_in_more_rows(grouped, monkeypatch):
    policy, requests = grouped
    distinct = [Request(replace(request.context), request.seed) for request in requests]
    limits = BatchLimits(cached_tokens={"rollout": 4 * len(requests[0].context.tokens) + 32 * 2})
    (shared,), (apart,) = (
        batches_by_round(monkeypatch, policy, own, 1, lambda *_: True, limits=limits) for own in (requests, distinct)
    )
    assert shared == [32]
    assert 4 <= max(apart) < 8


def test_each_phase_has_its_own_limit_and_the_updates_grows_back(settings, monkeypatch, capsys):
    rollouts, passes, act, score = [], {}, LanguagePolicy.generate, LanguagePolicy.score

    def acting(policy, requests, capacity, *rest):
        if requests[0].seed is None and capacity.rows > 1:  # evaluation is greedy
            raise torch.OutOfMemoryError("out of memory")
        rollouts.extend([] if requests[0].seed is None else [capacity.rows])
        return act(policy, requests, capacity, *rest)

    def scoring(policy, steps, *rest):
        passes.setdefault(policy.version + 1, []).append(len(steps))
        if passes.get(2) == [8]:
            raise torch.OutOfMemoryError("out of memory")
        return score(policy, steps, *rest)

    monkeypatch.setattr(LanguagePolicy, "generate", acting)
    monkeypatch.setattr(LanguagePolicy, "score", scoring)
    mmrl.train("image_qa", settings | {"train.steps": 6, "eval.limit": 3})
    assert rollouts == [8] * 6
    assert (len(passes[3]) > 1, passes[6]) == (True, [8])
    assert "Lowering the evaluation batch's tokens" in capsys.readouterr().err


def test_a_sample_that_cannot_fit_shows_before_the_first_step(settings, monkeypatch):
    limit(monkeypatch, "score", lambda policy, steps, *_: all(len(step.action.tokens) < 60 for step in steps))
    with pytest.raises(RunError, match="smaller batches cannot help"):
        mmrl.train("image_qa", settings | {"rollout.max_new_tokens": 64})
    assert not (Path(settings["run.dir"]) / "metrics.jsonl").exists()


@pytest.mark.skipif(DEVICE != "cuda", reason="needs MMRL_TEST_DEVICE=cuda")
def test_a_real_lack_of_memory_changes_no_gradient(tiny):
    policy = make_policy(tiny())
    groups = make_groups(policy, mixed_prompts() * 8, lengths=(200, 300, 250, 280))
    roomy = {"train.micro_batch_tokens": 10**6}
    torch.cuda.reset_peak_memory_stats()
    expected = gradient(policy, groups, roomy)[0]
    torch.cuda.empty_cache()
    held, total = torch.cuda.memory_reserved(), torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction((held + (torch.cuda.max_memory_allocated() - held) / 2) / total)
    try:
        found = gradient(policy, groups, roomy)[0]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert policy.micro_batch.size < 10**6
    assert relative_error(found, expected) < 1e-4


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_four_bits_shrink_the_language_model_and_keep_the_paths_equal(tiny, dtype):
    pytest.importorskip("bitsandbytes")
    settings = {"model.dtype": dtype, "model.connector": "full"}
    whole, small = (make_policy(tiny("qwen2_5_vl"), settings | {"model.quantization": q}) for q in (None, "4bit"))
    sizes = [
        sum(w.nbytes for w in p.family.language.layers.parameters() if not w.requires_grad) for p in (whole, small)
    ]
    assert sizes[1] < 0.3 * sizes[0]
    groups = make_groups(small)
    shared = gradient(small, groups)[0]
    assert torch.cosine_similarity(shared, gradient(whole, groups)[0], dim=0) > 0.6
    small.share_context(False)
    assert relative_error(shared, gradient(small, groups)[0]) < {"float32": 1e-4, "bfloat16": 0.1}[dtype]


def test_a_four_bit_run_exports_the_model_that_it_trained(settings, cli, tmp_path):
    pytest.importorskip("bitsandbytes")
    run = mmrl.train("image_qa", settings | {"model.quantization": "4bit"})
    assert all(step["sampler_gap"] < 1e-4 and step["grad_norm"] > 0 for step in metrics(run.dir))
    assert cli("export", run.dir, tmp_path / "out").status == 0
    assert {weight.dtype for weight in load_file(tmp_path / "out/model.safetensors").values()} == {torch.bfloat16}
    folder = RunFolder.existing(run.dir)
    exported = make_policy(str(tmp_path / "out"), {"data.max_pixels": settings["data.max_pixels"]}, trained=False)
    policies = exported, *(open_policy(folder, folder.config(), step) for step in (2, 0))
    found, expected, untrained = (policy.log_probs(steps_of(make_groups(policy))) for policy in policies)
    assert (found - expected).abs().max() < 0.05 * (untrained - expected).abs().max()


def test_four_bits_cannot_be_trained_in_full():
    with pytest.raises(InputError, match="cannot be trained"):
        config_from({"model.quantization": "4bit", "model.language": "full"})
