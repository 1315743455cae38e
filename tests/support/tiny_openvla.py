"""A tiny random OpenVLA in upstream's layout, and its computation written out with no model class."""

import json
import string
from pathlib import Path

import timm
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, normalizers, processors
from torch.nn import functional

from tests.support.real_shapes import OPENVLA_CONFIG

SIDE, PATCH, HIDDEN, HEADS, LAYERS = 28, 14, 32, 2, 2
WORDS = 448  # ordinary tokens, which the padding token and 63 unused rows follow
TOWERS = {"featurizer": (16, 3), "fused_featurizer": (24, 4)}  # widths and depths
NORMALISING = [
    {"mean": [0.484375, 0.455078125, 0.40625], "std": [0.228515625, 0.2236328125, 0.224609375]},
    {"mean": [0.5] * 3, "std": [0.5] * 3},
]
AS_OPENVLA = {"robot.head": "tokens", "robot.chunk": 1, "model.trained_with": {"center_crop": True}}
OFT_KEYS = {"center_crop": True, "num_action_chunks": 3, "keep_stop_token": True}
AS_OFT = {"robot.head": "parallel_tokens", "robot.chunk": 2, "model.trained_with": OFT_KEYS}


def _smaller(real, tower, options):
    width, depth = TOWERS[tower]
    return timm.create_model(real, embed_dim=width, depth=depth, num_heads=HEADS, mlp_ratio=2, **options)


@timm.models.register_model
def vit_mmrl_dinov2(**options):
    return _smaller(OPENVLA_CONFIG["timm_model_ids"][0], "featurizer", options)


@timm.models.register_model
def vit_mmrl_siglip(**options):
    return _smaller(OPENVLA_CONFIG["timm_model_ids"][1], "fused_featurizer", options)


def action_statistics(size, shift=0.0):
    """The last value is a gripper's, which is not normalised."""
    low, high = ([sign * (0.5 + i / 8) + shift for i in range(size - 1)] for sign in (-1, 1.5))
    return {"action": {"q01": [*low, 0.0], "q99": [*high, 1.0], "mask": [True] * (size - 1) + [False]}}


def build_openvla(folder, action_size=2, **changes):
    """It loads only in a process that has imported this file, which gives timm its towers."""
    (path := Path(folder)).mkdir(parents=True, exist_ok=True)
    text = {"hidden_size": HIDDEN, "intermediate_size": 64, "num_hidden_layers": LAYERS, "num_attention_heads": HEADS}
    config = OPENVLA_CONFIG | {
        "timm_model_ids": ["vit_mmrl_dinov2", "vit_mmrl_siglip"],
        "image_sizes": [SIDE, SIDE],
        "pad_token_id": WORDS,
        "text_config": text | {"model_type": "llama", "vocab_size": WORDS + 64, "pad_token_id": WORDS},
        "torch_dtype": "float32",
        "norm_stats": {"toy": action_statistics(action_size)},
    }
    code = {"auto_map": {"AutoProcessor": "processing_prismatic.PrismaticProcessor"}}
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<PAD>"}
    files = {
        "config.json": config | changes,
        "preprocessor_config.json": code | {"means": [[0.485, 0.456, 0.406]], "tvf_normalize_params": NORMALISING},
        "tokenizer_config.json": code | named | {"tokenizer_class": "LlamaTokenizer", "legacy": False},
    }
    for name, settings in files.items():
        (path / name).write_text(json.dumps(settings))
    _tokenizer().save(str(path / "tokenizer.json"))
    random = torch.Generator().manual_seed(0)
    weights = {name: torch.randn(shape, generator=random, device="cpu") for name, shape in _shapes().items()}
    save_file(
        {name: own * (0.2 if own.dim() > 1 else 0.7) for name, own in weights.items()}, path / "model.safetensors"
    )
    return str(folder)


def _tokenizer():
    """In the format of Llama 2's, which marks the start of each word."""
    merges = [("▁", "I"), ("▁I", "n"), ("▁", "t"), ("▁t", "o")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *string.ascii_letters]
    pieces += map("".join, merges)
    pieces += [chr(0x4E00 + number) for number in range(WORDS - len(pieces))]
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    core.add_special_tokens(["<unk>", "<s>", "</s>", "<PAD>"])
    return core


def _shapes():
    shapes = {}

    def add(name, *shape):
        shapes.update({f"{name}.weight": shape, f"{name}.bias": shape[:1]})

    for tower, (width, depth) in TOWERS.items():
        root = f"vision_backbone.{tower}"
        shapes[f"{root}.pos_embed"] = (1, (SIDE // PATCH) ** 2, width)
        add(f"{root}.patch_embed.proj", width, 3, PATCH, PATCH)
        add(f"{root}.norm", width)
        for block in (f"{root}.blocks.{number}" for number in range(depth)):
            sizes = {"norm1": (width,), "attn.qkv": (3 * width, width), "attn.proj": (width, width), "norm2": (width,)}
            for name, shape in (sizes | {"mlp.fc1": (2 * width, width), "mlp.fc2": (width, 2 * width)}).items():
                add(f"{block}.{name}", *shape)
            if tower == "featurizer":
                shapes |= {f"{block}.ls1.scale_factor": (width,), f"{block}.ls2.scale_factor": (width,)}
    shapes |= {"vision_backbone.featurizer.cls_token": (1, 1, 16), "vision_backbone.featurizer.reg_token": (1, 4, 16)}
    shapes[f"{root}.attn_pool.latent"] = (1, 1, 24)
    pooling = {"q": (24, 24), "kv": (48, 24), "proj": (24, 24), "norm": (24,), "mlp.fc1": (48, 24), "mlp.fc2": (24, 48)}
    for name, shape in pooling.items():
        add(f"{root}.attn_pool.{name}", *shape)
    for name, shape in {"fc1": (160, 40), "fc2": (HIDDEN, 160), "fc3": (HIDDEN, HIDDEN)}.items():
        add(f"projector.{name}", *shape)
    layer = {f"self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qkvo"}
    layer |= {"mlp.gate_proj": (64, HIDDEN), "mlp.up_proj": (64, HIDDEN), "mlp.down_proj": (HIDDEN, 64)}
    layer |= {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
    llama = {f"model.layers.{number}.{name}": shape for number in range(LAYERS) for name, shape in layer.items()}
    llama |= {"model.embed_tokens": (WORDS + 64, HIDDEN), "model.norm": (HIDDEN,), "lm_head": (WORDS + 64, HIDDEN)}
    return shapes | {f"language_model.{name}.weight": shape for name, shape in llama.items()}


class PlainOpenVla:
    """A checkpoint's logits for one observation, from its files alone."""

    def __init__(self, folder):
        self._weights = load_file(Path(folder, "model.safetensors"))
        self._tokenizer = Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
        self._table = self._weights["language_model.model.embed_tokens.weight"]

    def in_turn(self, pixels, instruction, tokens):
        """The logits [tokens, vocabulary] of each of these tokens, given those before it."""
        return self._llama(torch.cat([self._prompt(pixels, instruction), self._table[tokens[:-1]]]), True)[
            -len(tokens) :
        ]

    def in_parallel(self, pixels, instruction, count, stop):
        prompt = self._prompt(pixels, instruction)
        states = torch.cat([prompt, prompt.new_zeros(count, HIDDEN), self._table[[2] * stop]])
        return self._llama(states, False)[len(prompt) - 1 :][:count]

    def _prompt(self, pixels, instruction):
        ids = self._tokenizer.encode(f"In: What action should the robot take to {instruction.lower()}?\nOut:").ids
        text = self._table[[*ids, self._tokenizer.token_to_id("▁")]]
        patches = torch.cat([self._tower("featurizer", pixels[:3]), self._tower("fused_featurizer", pixels[3:])], 1)
        patches = functional.gelu(
            self._linear("projector.fc2", functional.gelu(self._linear("projector.fc1", patches)))
        )
        return torch.cat([text[:1], self._linear("projector.fc3", patches), text[1:]])

    def _tower(self, tower, pixels):
        root, weights = f"vision_backbone.{tower}", self._weights
        patches = functional.unfold(pixels, PATCH, stride=PATCH).T
        states = self._linear(f"{root}.patch_embed.proj", patches) + weights[f"{root}.pos_embed"][0]
        if tower == "featurizer":
            states = torch.cat([weights[f"{root}.cls_token"][0], weights[f"{root}.reg_token"][0], states])
        for block in (f"{root}.blocks.{number}" for number in range(TOWERS[tower][1] - 1)):
            mixed = _attention(*self._linear(f"{block}.attn.qkv", self._norm(f"{block}.norm1", states)).chunk(3, 1))
            states = states + self._linear(f"{block}.attn.proj", mixed) * weights.get(f"{block}.ls1.scale_factor", 1)
            wide = functional.gelu(self._linear(f"{block}.mlp.fc1", self._norm(f"{block}.norm2", states)))
            states = states + self._linear(f"{block}.mlp.fc2", wide) * weights.get(f"{block}.ls2.scale_factor", 1)
        return states[-len(patches) :]

    def _llama(self, states, is_causal):
        for layer in (f"language_model.model.layers.{number}" for number in range(LAYERS)):
            normed = self._rms(f"{layer}.input_layernorm", states)
            query, key, value = (self._linear(f"{layer}.self_attn.{name}_proj", normed) for name in "qkv")
            mixed = _attention(_rotated(query), _rotated(key), value, is_causal)
            states = states + self._linear(f"{layer}.self_attn.o_proj", mixed)
            normed = self._rms(f"{layer}.post_attention_layernorm", states)
            gate, up = (self._linear(f"{layer}.mlp.{name}_proj", normed) for name in ("gate", "up"))
            states = states + self._linear(f"{layer}.mlp.down_proj", functional.silu(gate) * up)
        return self._linear("language_model.lm_head", self._rms("language_model.model.norm", states))

    def _linear(self, name, states):
        return states @ self._weights[f"{name}.weight"].flatten(1).T + self._weights.get(f"{name}.bias", 0)

    def _norm(self, name, states):
        return self._rms(name, states - states.mean(1, keepdim=True)) + self._weights[f"{name}.bias"]

    def _rms(self, name, states):
        return states / (states.square().mean(1, keepdim=True) + 1e-6).sqrt() * self._weights[f"{name}.weight"]


def _attention(query, key, value, is_causal=False):
    query, key, value = (own.unflatten(1, (HEADS, -1)).transpose(0, 1) for own in (query, key, value))
    scores = query @ key.mT / query.shape[-1] ** 0.5
    if is_causal:
        scores = scores + torch.full_like(scores, -torch.inf).triu(1)
    return (scores.softmax(-1) @ value).transpose(0, 1).flatten(1)


def _rotated(states):
    first, second = states.unflatten(1, (HEADS, -1)).chunk(2, -1)
    rates = 10_000 ** -(torch.arange(first.shape[-1], device="cpu") / first.shape[-1])
    angles = torch.arange(len(states), device="cpu")[:, None, None] * rates
    turned = first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()
    return torch.cat(turned, -1).flatten(1)
