from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from mmrl.algorithms.algorithm import Algorithm
from mmrl.training.teachers.opening import open_teachers
from tests.support.policies import ask, configure, gradient, make_groups, make_policy, relative_error, steps_of
from tests.support.rows import picture

pytestmark = pytest.mark.trl


def padded(rows, side):
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_side=side)


QUESTIONS = {"What colour?": picture("red", (112, 56)), "And which colour is this one?": picture("blue", (56, 140))}
TEMPERATURE = 0.8
SETTINGS = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "report_to": "none"}


@pytest.fixture
def policy(tiny):
    policy = make_policy(tiny("qwen2_5_vl"), {"model.language": "full", "rollout.temperature": TEMPERATURE})
    policy.head.banned = policy.head.banned[:0]  # TRL lets the policy write image placeholders
    return policy


@pytest.fixture
def groups(policy):
    groups = make_groups(policy, [ask(text, image) for text, image in QUESTIONS.items()])
    for step in steps_of(groups):
        object.__setattr__(step.action, "tokens", tuple(token % 256 for token in step.action.tokens))
    return groups


def in_trl(kind, model, policy, groups, **arguments):
    """The loss and the gradient. TRL gets its own copy of the model, and makes its own inputs from the questions."""
    from datasets import Dataset
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(model, padding_side="left")
    trainer = kind(
        model=AutoModelForImageTextToText.from_pretrained(model),
        processing_class=processor,
        train_dataset=Dataset.from_list([{"prompt": "unused"}] * 2),
        **arguments,
    )
    chats = [
        [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": text}]}]
        for text, image in QUESTIONS.items()
        for _ in range(4)
    ]
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "processor_kwargs": {"padding": True}}
    prompts = processor.apply_chat_template(chats, add_generation_prompt=True, **options)
    answers = [step.action.tokens for step in steps_of(groups)]
    mask = padded([[1] * len(answer) for answer in answers], "right")
    rewards = torch.tensor([[episode.reward for episode in group.episodes] for group in groups])
    inputs = {
        "prompt_ids": prompts["input_ids"],
        "prompt_mask": prompts["attention_mask"],
        "completion_ids": padded(answers, "right"),
        "completion_mask": mask,
        "advantages": ((rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-6)).flatten(),
        "num_items_in_batch": mask.sum(),
        "pixel_values": prompts["pixel_values"],
        "image_grid_thw": prompts["image_grid_thw"],
        "mm_token_type_ids": torch.cat([prompts["mm_token_type_ids"], torch.zeros_like(mask)], dim=1),
        "num_images": [1] * 8,
    }
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    loss = trainer.compute_loss(trainer.model, inputs)
    loss.backward()

    weights = dict(trainer.model.named_parameters())
    return loss.item(), torch.cat([weights[name].grad.flatten() for name in policy.trained])


@pytest.mark.parametrize(("aggregation", "loss_type"), [("response_mean", "grpo"), ("token_mean", "dapo")])
def test_loss_and_gradient_match_trl(tiny, policy, groups, tmp_path, aggregation, loss_type):
    from trl import GRPOConfig, GRPOTrainer

    ours, stats = gradient(policy, groups, {"algorithm.aggregation": aggregation})
    args = GRPOConfig(str(tmp_path), num_generations=4, temperature=TEMPERATURE, loss_type=loss_type, **SETTINGS)
    rewards = {"reward_funcs": lambda completions, **_: [0.0] * len(completions)}
    loss, theirs = in_trl(GRPOTrainer, tiny("qwen2_5_vl"), policy, groups, args=args, **rewards)
    assert stats.losses["policy_loss"] == pytest.approx(loss, abs=1e-6)
    assert relative_error(ours.cpu(), theirs) <= 1e-4


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
def test_distillation_matches_trl(tiny, policy, groups, tmp_path, monkeypatch, beta):
    from transformers import AutoModelForImageTextToText
    from trl import DistillationConfig, DistillationTrainer

    name = tiny("qwen2_5_vl", seed=1)
    overrides = {"algorithm": {"name": "distill", "distill_beta": beta}, "teacher.name": name}
    teachers = open_teachers(configure(tiny("qwen2_5_vl"), overrides), policy, False)
    teachers["teacher"]._head.banned = policy.head.banned
    context = SimpleNamespace(teachers=teachers)
    monkeypatch.setattr("tests.support.policies.Algorithm", lambda config: Algorithm(config, context))
    ours, stats = gradient(policy, groups, overrides)

    args = DistillationConfig(str(tmp_path), beta=beta, temperature=TEMPERATURE, **SETTINGS)
    teacher = AutoModelForImageTextToText.from_pretrained(name)
    loss, theirs = in_trl(DistillationTrainer, tiny("qwen2_5_vl"), policy, groups, args=args, teacher_model=teacher)
    assert stats.losses["distill_loss"] == pytest.approx(loss, rel=1e-5)
    assert relative_error(ours.cpu(), theirs) <= 1e-4
