"""What evaluations keep between steps and runs, and each change that must miss it."""

import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import safetensors.torch
import torch

import mmrl
from mmrl.caches import cache_folder
from mmrl.modalities.image import png_bytes
from mmrl.models.language_policy import LanguagePolicy
from mmrl.models.request import Request
from mmrl.rollout.sampler import LocalSampler
from mmrl.training import evaluation_cache
from mmrl.training.evaluation_cache import EvaluationCache
from tests.support.policies import ask, configure, perturb
from tests.support.rows import picture, read_rows
from tests.support.runs import outcome

SMALL = {"data.max_pixels": 4096, "rollout.max_new_tokens": 3}
PROMPTS = [ask("?", picture(seed=seed)) for seed in range(2)]
NOTHING, RESPONSES, ALL = (0, 0), (0, 2), (2, 2)  # the images that are encoded, and the responses that are sampled


class Process:
    """A policy and its cache, as a new process would make them."""

    def __init__(self, model, overrides=None, shared=True):
        config = configure(str(model), SMALL | (overrides or {}))
        self.policy = LanguagePolicy(config)
        self.policy.share_context(shared)
        self.cache, self._sampler = EvaluationCache(self.policy, config), LocalSampler(self.policy)

    def sample(self, requests, pause):
        self._sampled += len(requests)
        return self._sampler.sample(requests)

    def evaluate(self, prompts=PROMPTS, is_repeatable=True, **asked):
        """Returns the work that it took, and keeps the responses."""
        self._sampled, before = 0, self.policy.vision.images_encoded
        with self.cache.around(self, is_repeatable) as sampler:
            actions = sampler.sample([Request(self.policy.renderer.start(own), **asked) for own in prompts])
        self.responses = [vars(action) for action in actions]
        return self.policy.vision.images_encoded - before, self._sampled


@pytest.fixture
def first(tiny):
    process = Process(tiny())
    assert process.evaluate() == ALL
    return process


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl"])
@pytest.mark.parametrize("overrides", [{}, {"model.dtype": "bfloat16"}, {"model.connector": "full"}])
def test_a_later_process_gets_the_same_numbers_for_less_work(tiny, family, overrides):
    first, untrained, trained, uncached = (
        Process(tiny(family), overrides | own) for own in ({}, {"run.seed": 5}, {}, {"eval.cache_gb": 0})
    )
    assert (first.evaluate(), untrained.evaluate()) == (ALL, NOTHING)
    assert untrained.responses == first.responses
    for process in (trained, uncached):
        perturb(process.policy)
        process.policy.load_weights(process.policy.snapshot())
    assert (trained.evaluate(), uncached.evaluate()) == (RESPONSES, ALL)
    assert trained.responses == uncached.responses != first.responses


@pytest.mark.parametrize(
    ("overrides", "work"),
    [
        ({"train.learning_rate": 0.5, "algorithm": "rloo", "rollout.group_size": 3}, NOTHING),
        ({"rollout.max_new_tokens": 4}, RESPONSES),
        ({"rollout.min_new_tokens": 2}, RESPONSES),
        ({"rollout.temperature": 0.5}, RESPONSES),
        ({"rollout.top_p": 0.5}, RESPONSES),
        ({"model.language": "full"}, RESPONSES),
        ({"model.connector": "full"}, ALL),
        ({"model.tower": "lora"}, ALL),
        ({"model.dtype": "bfloat16"}, ALL),
        ({"data.max_pixels": 1024}, ALL),
        ({"video.max_pixels": 1024}, ALL),
        ({"eval.cache_gb": 0}, ALL),
    ],
    ids=str,
)
def test_a_setting_misses_what_it_changes(tiny, first, overrides, work):
    assert Process(tiny(), overrides).evaluate() == work


def test_a_shorter_tower_misses(tiny):
    works = [Process(tiny(), {"model.connector": "full", "model.tower_layers": n}).evaluate() for n in (None, 1)]
    assert works == [ALL, ALL]


def test_other_requests_miss(tiny, first):
    assert first.evaluate(seed=1) == first.evaluate(seed=2) == first.evaluate(max_new_tokens=2) == RESPONSES
    assert first.evaluate(seed=1) == NOTHING
    assert first.evaluate([ask("Why?", picture(seed=seed)) for seed in range(2)]) == RESPONSES
    assert first.evaluate([PROMPTS[0], ask("?", picture(seed=9))]) == (1, 2)
    assert Process(tiny(), shared=False).evaluate()[1] == 2


@pytest.mark.parametrize("part", ["vision_model", "connector", "text_model"])
def test_one_changed_weight_misses_and_a_moved_folder_does_not(tiny, first, tmp_path, part):
    file = shutil.copytree(tiny(), tmp_path / "model") / "model.safetensors"
    assert Process(file.parent).evaluate() == NOTHING
    weights = safetensors.torch.load(file.read_bytes())
    max((own for name, own in weights.items() if part in name), key=torch.numel).view(-1)[-1] += 0.01
    safetensors.torch.save_file(weights, file, {"format": "pt"})
    assert Process(file.parent).evaluate() == ALL


def test_other_preprocessing_misses(tiny, first, tmp_path):
    file = shutil.copytree(tiny(), tmp_path / "model") / "processor_config.json"
    settings = json.loads(file.read_text())
    settings["image_processor"]["image_mean"] = [0.4] * 3
    file.write_text(json.dumps(settings))
    assert Process(file.parent).evaluate() == ALL


def test_a_starting_adapter_misses_and_so_does_another_in_its_place(tiny, first, tmp_path):
    for _ in range(2):
        perturb(first.policy)
        first.policy.save(tmp_path)
        assert [Process(tiny(), {"model.adapter": tmp_path}).evaluate() for _ in range(2)] == [ALL, NOTHING]


@pytest.mark.parametrize(
    ("module", "name", "other"),
    [
        (evaluation_cache, "version", lambda _: "99"),
        (evaluation_cache, "_source_digest", lambda: "edited"),
        (torch, "get_num_threads", lambda: 99),
        (torch.cpu, "get_capabilities", lambda: {"cpu_name": "another"}),
    ],
)
def test_other_code_or_another_machine_misses(tiny, first, monkeypatch, module, name, other):
    monkeypatch.setattr(module, name, other)
    assert Process(tiny()).evaluate() == ALL


def test_a_frame_is_known_by_its_pixels_and_not_by_its_files_sampled_digest(tiny):
    @dataclass(frozen=True)
    class Frame:
        seed: int
        size, digest = (64, 64), "the same blocks"

        def read_bytes(self):
            return png_bytes(picture(seed=self.seed))

    works = [Process(tiny()).evaluate([ask("?", Frame(seed))]) for seed in (0, 1, 1)]
    assert works == [(1, 1), (1, 1), NOTHING]


def test_a_model_with_code_of_its_own_keeps_nothing_on_disk(tiny):
    assert Process(tiny(), {"model.trust_remote_code": True}).evaluate() == ALL
    assert not cache_folder("evaluation").exists()


def test_batches_that_timing_decides_are_found_response_by_response(tiny):
    process = Process(tiny())
    assert process.evaluate(PROMPTS[1:], is_repeatable=False) == (1, 1)
    alone = process.responses
    assert process.evaluate(is_repeatable=False) == (1, 1)
    assert process.responses[1:] == alone != process.responses[:1]


def test_a_pass_that_is_stopped_leaves_its_features_and_no_responses(tiny):
    process = Process(tiny())
    requests = [Request(process.policy.renderer.start(own)) for own in PROMPTS]

    def stopped():
        with process.cache.around(LocalSampler(process.policy), True) as sampler:
            sampler.sample(requests)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        stopped()
    assert Process(tiny()).evaluate() == RESPONSES


def test_a_damaged_cache_costs_only_time(tiny, first):
    for path in cache_folder("evaluation").iterdir():
        path.write_bytes(path.read_bytes()[:-4] + b"0000")
    later = Process(tiny())
    assert later.evaluate() == ALL
    assert later.responses == first.responses


def test_training_images_evict_no_evaluations_and_are_not_written(tiny):
    process = Process(tiny(), {"data.cache_mb": 1})
    process.evaluate()
    shutil.rmtree(cache_folder("evaluation"))
    vision = process.policy.vision
    for number, media in enumerate(process.policy.renderer.start(PROMPTS[0]).media * 3):
        vision.cached(number, lambda: [torch.zeros(2**17)])
        vision.features(replace(media, key=str(number)))
    assert not cache_folder("evaluation").exists()
    assert process.evaluate() == RESPONSES


@pytest.mark.slow
def test_a_second_run_is_the_first_with_fewer_images_encoded_and_its_own_rewards(settings, tmp_path, capsys):
    settings |= {"eval.limit": 4, "eval.pass_k": 2, "eval.cache_dir": tmp_path / "cache", "data.holdout": 0.3}
    cold = mmrl.train("image_qa", settings)
    assert "from the cache" not in capsys.readouterr().err
    warm = mmrl.train("image_qa", settings | {"run.dir": tmp_path / "warm"})
    assert "4 responses of the untrained model were read from the cache" in capsys.readouterr().err
    assert (cold.summary["images_encoded"], warm.summary["images_encoded"]) == (4 + 4, 4)
    assert outcome(warm.dir) == outcome(cold.dir)
    for step in ("step_000000", "step_000002"):
        assert len({(run.dir / "evals" / step / "predictions.jsonl").read_text() for run in (cold, warm)}) == 1
    other = mmrl.train("image_qa", settings | {"run.dir": tmp_path / "other"}, rewards=[lambda response: 0.25])
    assert other.summary["eval_before"]["score"] == 0.25


@pytest.mark.slow
def test_a_strangers_run_does_not_choose_the_cache(settings, tmp_path, monkeypatch):
    run = mmrl.train("image_qa", settings | {"eval.limit": 2, "eval.cache_dir": (moved := tmp_path / "cache")})
    shutil.rmtree(moved)
    mmrl.evaluate(str(run.dir), {})
    assert (moved.exists(), cache_folder("evaluation").exists()) == (True, False)
    shutil.rmtree(moved)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another user"))
    mmrl.evaluate(str(run.dir), {})
    assert (moved.exists(), cache_folder("evaluation").exists()) == (False, True)


def test_sampled_responses_do_not_depend_on_how_many_tasks_go_together(settings):
    def samples(overrides):
        asked = {"data.eval": settings["data.train"], "eval.limit": 20, "eval.pass_k": 4, "eval.cache_gb": 0}
        rows = read_rows(Path(mmrl.evaluate("image_qa", settings | asked | overrides)["predictions"]))
        return [[own["response"] for own in row["samples"]] for row in rows]

    assert samples({"rollout.prompts_per_step": 1, "rollout.batch_size": 1}) == samples({"rollout.prompts_per_step": 8})
