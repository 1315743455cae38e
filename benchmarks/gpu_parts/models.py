"""Random checkpoints of Qwen3-VL-4B's shape, and short runs of them."""

import shutil
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
import transformers as hf

import mmrl
from gpu_parts.checks import GB, Bench, Trial, free_device, require
from mmrl.planning.fitting import Card
from tests.support.runs import metrics
from tests.support.tiny_models import SPECS, make_tokenizer

TEXT = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "vocab_size": 151_936}
TEXT |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 262_144}
ROPE = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
VISION = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16, "out_hidden_size": 2560}
VISION |= {"patch_size": 16, "num_position_embeddings": 2304, "deepstack_visual_indexes": [5, 11, 17]}
MOST_SAMPLER_GAP = 0.2  # nats a token. A random model's logits have a spread of about 1, as has a wrong pass's gap
DRY_RUN_CARD = 80 * GB
_NARROW_TEXT = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
_NARROW_VISION = {"hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}


def random_qwen(bench: Bench, layers: int | None = None) -> str:
    """The folder of the model, which is built on the device once. `layers` cuts both the decoder and the tower."""
    layers = 2 if bench.is_dry_run else layers
    folder = bench.work / f"qwen3-vl-{bench.device}-{layers or 'whole'}"
    if not folder.exists():
        shutil.rmtree(draft := bench.work / "draft", ignore_errors=True)
        _save(draft, bench, layers)
        draft.rename(folder)
        free_device()  # or the model would count towards the first run's memory
    return str(folder)


def _save(folder: Path, bench: Bench, layers: int | None) -> None:
    spec, text, vision = SPECS["qwen3_vl"], TEXT | {"rope_parameters": dict(ROPE)}, dict(VISION)
    if layers:
        text["num_hidden_layers"] = layers
        vision |= {"depth": layers, "deepstack_visual_indexes": list(range(layers))[:3]}
    if bench.is_dry_run:
        text, vision = text | _NARROW_TEXT | {"vocab_size": 1024}, vision | _NARROW_VISION
    tokenizer = make_tokenizer(spec.tokens, filler=text["vocab_size"] - len(make_tokenizer(spec.tokens)))
    ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    media = {name: tokenizer.convert_tokens_to_ids(token) for name, token in spec.ids.items()}
    config = hf.Qwen3VLConfig(text_config=text | ids, vision_config=vision, tie_word_embeddings=True, **media)
    torch.manual_seed(0)
    with torch.device(bench.device):
        model = hf.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    # A trained model knows better than to write these.
    model.generation_config = hf.GenerationConfig(**ids, suppress_tokens=list(media.values()))
    model.save_pretrained(folder)
    spec.processor(tokenizer=tokenizer, chat_template=spec.template).save_pretrained(folder)


def run_settings(trial: Trial, model: str) -> dict[str, Any]:
    """Overrides that put any recipe on the device in bfloat16, with no evaluation."""
    where = {"model.name": model, "model.device": trial.bench.device, "run.dir": str(trial.folder / "run")}
    return where | {"model.dtype": "bfloat16", "eval.limit": 0}


def train(trial: Trial, recipe: str, settings: dict[str, Any], card: int | None = None) -> mmrl.Run:
    """The run plans for a `card` of so many bytes, if one is given. A dry run makes one up, or it would not plan."""
    if card is None and not trial.bench.is_dry_run:
        return mmrl.train(recipe, settings)
    size = card or DRY_RUN_CARD
    with patch.object(Card, "find", return_value=Card(size, size)):
        return mmrl.train(recipe, settings)


def train_briefly(trial: Trial, recipe: str, settings: dict[str, Any]) -> list[dict[str, Any]]:
    """Trains, notes the pace, and requires what any healthy run has. Returns the metrics of its steps of RL."""
    run = train(trial, recipe, settings)
    steps = [step for step in metrics(run.dir) if step["reward"] is not None]
    require(all(step["grad_norm"] for step in steps), "A step's gradient was zero or not finite.")
    trial.figures.update(
        seconds_a_step=median(step["seconds"] for step in steps[1:] or steps),
        peak_gb=steps[-1].get("device_bytes", 0) / GB,
        prompt_tokens=round(steps[-1]["prompt_tokens"]),
        sampler_gap=max(step["sampler_gap"] for step in steps),
    )
    require(trial.figures["sampler_gap"] < MOST_SAMPLER_GAP, "The sampler's log-probs are not the trainer's.")
    return steps
