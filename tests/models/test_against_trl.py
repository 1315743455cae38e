import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from tests.support.policies import ask, gradient, make_groups, make_policy, relative_error, steps_of
from tests.support.rows import picture

pytestmark = pytest.mark.trl


def padded(rows, side):
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_side=side)


@pytest.mark.parametrize(("aggregation", "loss_type"), [("response_mean", "grpo"), ("token_mean", "dapo")])
def test_loss_and_gradient_match_trl(tiny, tmp_path, aggregation, loss_type):
    """TRL gets its own copy of the model, and makes its own inputs from the same prompts and pictures."""
    from datasets import Dataset
    from transformers import AutoModelForImageTextToText, AutoProcessor
    from trl import GRPOConfig, GRPOTrainer

    model, temperature = tiny("qwen2_5_vl"), 0.8
    policy = make_policy(model, {"model.language": "full", "rollout.temperature": temperature})
    policy.head.banned = policy.head.banned[:0]  # TRL lets the policy write image placeholders
    questions = {"What colour?": picture("red", (112, 56)), "And which colour is this one?": picture("blue", (56, 140))}
    groups = make_groups(policy, [ask(text, image) for text, image in questions.items()])
    for step in steps_of(groups):
        object.__setattr__(step.action, "tokens", tuple(token % 256 for token in step.action.tokens))
    ours, stats = gradient(policy, groups, {"algorithm.aggregation": aggregation})

    processor = AutoProcessor.from_pretrained(model, padding_side="left")
    trainer = GRPOTrainer(
        model=AutoModelForImageTextToText.from_pretrained(model),
        processing_class=processor,
        reward_funcs=lambda completions, **_: [0.0] * len(completions),
        train_dataset=Dataset.from_list([{"prompt": "unused"}] * 2),
        args=GRPOConfig(
            output_dir=str(tmp_path),
            use_cpu=True,
            bf16=False,
            activation_checkpointing=False,
            report_to="none",
            num_generations=4,
            temperature=temperature,
            loss_type=loss_type,
        ),
    )
    chats = [
        [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": text}]}]
        for text, image in questions.items()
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
    theirs = torch.cat([weights[name].grad.flatten() for name in policy.trained])
    assert stats.losses["policy_loss"] == pytest.approx(loss.item(), abs=1e-6)
    assert relative_error(ours.cpu(), theirs) <= 1e-4
