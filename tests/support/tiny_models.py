"""Tiny random checkpoints of each model family, made offline from the family's real classes."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial

import torch
import transformers as hf
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from tests.support import LONG
from tests.support import tiny_chats as chats

# Ġ and Ċ are the byte-level spellings of a space and a newline.
MERGES = [(word[:i], word[i]) for word in ("red", "blue", "ĊĊĊ") for i in range(1, len(word))]
MERGES += [("g", "re"), ("e", "n"), ("gre", "en"), ("Ġ", "red"), ("Ġ", "blue"), ("Ġ", "green")]


@dataclass(frozen=True)
class Family:
    tokens: chats.Tokens
    template: str
    processor: Callable  # takes `tokenizer` and `chat_template`
    text: dict
    vision: dict
    ids: dict  # config attribute -> token
    tied: bool
    config: dict = field(default_factory=dict)
    model_type: str | None = None  # if it is not the name in `SPECS`


WIDTH = 64
TEXT = {"hidden_size": WIDTH, "intermediate_size": 96, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 8192}
VIT = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
VIT_56 = VIT | {"image_size": 56, "patch_size": 14}
SQUARE_56 = {"height": 56, "width": 56}
QWEN_VIT = {"hidden_size": 32, "intermediate_size": 64, "out_hidden_size": WIDTH}
QWEN3_VIT = QWEN_VIT | {"num_position_embeddings": 16}
# A small theta keeps the slowest frequencies, which belong to the last axis, from being near zero.
MROPE = {"rope_type": "default", "rope_theta": 20.0, "mrope_section": [2, 3, 3]}
INTERLEAVED_MROPE = MROPE | {"mrope_section": [4, 2, 2], "mrope_interleaved": True}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
# Real checkpoints have these, which vLLM reads and transformers does not.
NORMED_ROUTER, GLM_ATTENTION = {"norm_topk_prob": True}, {"attention_bias": True, "use_qk_norm": False}
GEMMA4_LENGTH = {"default_output_length": 70}


def _smol_processor(name, **parts):
    tile = {"max_image_size": {"longest_edge": 64}, "size": {"longest_edge": 256}}
    if name == "SmolVLM":
        parts["video_processor"] = hf.SmolVLMVideoProcessor(**tile)
    images = getattr(hf, f"{name}ImageProcessor")(**tile)
    return getattr(hf, f"{name}Processor")(image_processor=images, image_seq_len=16, **parts)


def _qwen_processor(name, patch, **parts):
    cell = (2 * patch) ** 2
    options = {"patch_size": patch, "size": {"shortest_edge": 4 * cell, "longest_edge": 256 * cell}}
    videos = hf.Qwen2VLVideoProcessor
    if name == "Qwen3VL":
        videos = hf.Qwen3VLVideoProcessor
        options |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    return getattr(hf, f"{name}Processor")(
        image_processor=hf.Qwen2VLImageProcessor(**options), video_processor=videos(**options), **parts
    )


def _internvl_processor(**parts):
    images = hf.GotOcr2ImageProcessor(size=SQUARE_56, crop_to_patches=True)
    videos = hf.InternVLVideoProcessor(size=SQUARE_56)
    return hf.InternVLProcessor(image_processor=images, video_processor=videos, image_seq_length=4, **parts)


def _llava_processor(**parts):
    images = hf.CLIPImageProcessor(size={"shortest_edge": 56}, crop_size=SQUARE_56)
    class_token = {"num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    return hf.LlavaProcessor(image_processor=images, patch_size=14, **class_token, **parts)


def _gemma_processor(**parts):
    images = hf.Gemma3ImageProcessor(size=SQUARE_56)
    return hf.Gemma3Processor(image_processor=images, image_seq_length=4, **parts)


def _gemma4_processor(**parts):
    options = {"patch_size": 3, "pooling_kernel_size": 2, "max_soft_tokens": 70}
    images, videos = hf.Gemma4ImageProcessor(**options), hf.Gemma4VideoProcessor(**options)
    return hf.Gemma4Processor(hf.Gemma4AudioFeatureExtractor(), images, video_processor=videos, **parts)


def _glm_processor(name, **parts):
    size = {"shortest_edge": 8 * 28**2, "longest_edge": 512 * 28**2}
    images, videos = (getattr(hf, f"{name}{kind}Processor")(size=size) for kind in ("Image", "Video"))
    return getattr(hf, f"{name}Processor")(image_processor=images, video_processor=videos, **parts)


def _smol(name):
    return Family(
        chats.SMOL_TOKENS,
        chats.SMOL_TEMPLATE,
        partial(_smol_processor, name),
        text={"model_type": "llama"},
        vision=VIT | {"image_size": 64, "patch_size": 8},
        ids={"image_token_id": "<image>", "pad_token_id": "<|im_end|>"},
        tied=False,
        config={"scale_factor": 2},
    )


def _qwen(name, patch, template, text, vision, plain=()):
    return Family(
        chats.Tokens(chats.CHATML_NAMES, chats.QWEN_STOPS, chats.QWEN_MARKERS, plain),
        template,
        partial(_qwen_processor, name, patch),
        text=text,
        vision=vision | {"depth": 2, "num_heads": 2, "patch_size": patch},
        ids=chats.QWEN_IDS,
        tied=True,
    )


def _gemma4(text, vision):
    rope = {"rope_type": "default", "rope_theta": 20.0}
    partial_rope = rope | {"rope_type": "proportional", "partial_rotary_factor": 0.25}
    text |= {"head_dim": 16, "global_head_dim": 32, "sliding_window": 16, "final_logit_softcapping": 5.0}
    text |= {"rope_parameters": {"sliding_attention": rope, "full_attention": partial_rope}}
    vision |= {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 2240}
    vision |= VIT | GEMMA4_LENGTH | {"patch_size": 3, "pooling_kernel_size": 2}
    return Family(
        chats.GEMMA4_TOKENS,
        chats.GEMMA4_TEMPLATE,
        _gemma4_processor,
        text,
        vision,
        chats.GEMMA4_IDS,
        True,
        model_type="gemma4",
    )


def _glm(name, text):
    rope = MROPE | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    vision = QWEN_VIT | {"depth": 2, "num_heads": 2, "image_size": 56}
    processor = partial(_glm_processor, name)
    return Family(
        chats.GLM_TOKENS,
        chats.GLM_TEMPLATE,
        processor,
        text | GLM_ATTENTION | {"rope_parameters": rope},
        vision,
        chats.GLM_IDS,
        tied=False,
    )


def _with_experts(dense, **text):
    return replace(dense, text=dense.text | EXPERTS | {"num_experts": 4} | text)


SPECS = {
    "smolvlm": _smol("SmolVLM"),
    "idefics3": _smol("Idefics3"),
    "qwen2_vl": _qwen(
        "Qwen2VL",
        14,
        chats.QWEN2_TEMPLATE,
        text={"rope_parameters": MROPE},
        vision={"embed_dim": 32, "hidden_size": WIDTH, "mlp_ratio": 2},
    ),
    "qwen2_5_vl": _qwen(
        "Qwen2_5_VL",
        14,
        chats.QWEN2_TEMPLATE,
        text={"rope_parameters": MROPE},
        vision=QWEN_VIT | {"window_size": 56, "fullatt_block_indexes": [1]},
    ),
    "qwen3_vl": _qwen(
        "Qwen3VL",
        16,
        chats.chatml(chats.QWEN_IMAGE, call=chats.JSON_CALL),
        text={"head_dim": 16, "rope_parameters": INTERLEAVED_MROPE},
        vision=QWEN3_VIT | {"deepstack_visual_indexes": [0, 1]},
        plain=("<think>", "</think>", "<tool_call>", "</tool_call>"),
    ),
    "internvl": Family(
        chats.INTERNVL_TOKENS,
        chats.chatml("<IMG_CONTEXT>\n"),
        _internvl_processor,
        text={"model_type": "qwen2"},
        vision=VIT_56 | {"attention_bias": True},
        ids={"image_token_id": "<IMG_CONTEXT>"},
        tied=False,
        config={"image_seq_length": 4},
    ),
    "llava": Family(
        chats.LLAVA_TOKENS,
        chats.LLAVA_TEMPLATE,
        _llava_processor,
        text={"model_type": "llama"},
        vision=VIT_56 | {"model_type": "clip_vision_model"},
        ids={"image_token_index": "<image>"},
        tied=False,
        config={"image_seq_length": 16, "vision_feature_layer": -2},
    ),
    "gemma3": Family(
        chats.GEMMA_TOKENS,
        chats.GEMMA_TEMPLATE,
        _gemma_processor,
        text={"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 16}
        | {"layer_types": ["sliding_attention", "full_attention"]},
        vision=VIT_56 | {"vision_use_head": False},
        ids=chats.GEMMA_IDS,
        tied=True,
        config={"mm_tokens_per_image": 4},
    ),
    "qwen3_5": _qwen(
        "Qwen3VL",
        16,
        chats.QWEN3_5_TEMPLATE,
        text={"head_dim": 32, "rope_parameters": INTERLEAVED_MROPE | {"partial_rotary_factor": 0.5}}
        | {"layer_types": ["linear_attention", "full_attention"]}
        | {"linear_key_head_dim": 16, "linear_num_key_heads": 2}
        | {"linear_value_head_dim": 16, "linear_num_value_heads": 4},
        vision=QWEN3_VIT,
        plain=("<think>", "</think>", "<tool_call>", "</tool_call>"),
    ),
}
SPECS |= {
    "qwen3_vl_moe": _with_experts(SPECS["qwen3_vl"], **NORMED_ROUTER),
    "qwen3_5_moe": _with_experts(SPECS["qwen3_5"], shared_expert_intermediate_size=32),
    # Like E2B and E4B: inputs for each layer, and last layers that reuse earlier keys and values.
    "gemma4": _gemma4(
        {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 8},
        {"use_clipped_linears": True},
    ),
    # Like 26B-A4B: experts, images that attend both ways, and global layers whose values are their keys.
    "gemma4_moe": _gemma4(
        {"layer_types": ["sliding_attention", "full_attention"], "use_bidirectional_attention": "vision"}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
        {"standardize": True},
    ),
    "glm4v": _glm("Glm4v", {}),
    "glm4v_moe": _glm("Glm46V", EXPERTS | {"n_routed_experts": 4, "head_dim": 16}),
    "glm46v": _glm("Glm46V", {}),
}
FAMILIES = tuple(name for name in SPECS if LONG or name != "glm46v")  # which is glm4v with glm4v_moe's processor
DENSE = tuple(name for name in FAMILIES if LONG or not name.endswith("_moe"))  # experts change no input


def make_tokenizer(tokens, filler=0):
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + [left + right for left, right in MERGES]
    pieces += [f"Ġw{number}" for number in range(filler)]
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, MERGES))
    # Qwen's split keeps a run of newlines whole, so "\n" + "\n\n" merges across a template's seams.
    split = pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens([*tokens.named.values(), *tokens.unnamed])
    core.add_tokens(list(tokens.plain))
    if tokens.adds_bos:
        bos = tokens.named["bos_token"]
        core.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, core.token_to_id(bos))]
        )
    return hf.TokenizersBackend(tokenizer_object=core, extra_special_tokens=list(tokens.unnamed), **tokens.named)


@torch.no_grad()
def _randomize(model):
    """Give every weight a visible effect: the default initialisation leaves some tiny, zero or neutral."""
    for name, weight in sorted(model.named_parameters()):
        if name.endswith("A_log"):
            weight.uniform_(-4, -2)  # slow decay, so linear attention remembers the prompt
        elif weight.ndim == 1:
            weight.add_(torch.randn_like(weight), alpha=0.1)
        elif weight.ndim > 3:
            weight.normal_(std=weight[0].numel() ** -0.5)  # patches must not drown their positions
        else:
            weight.normal_(std=0.15)
    for name, buffer in sorted(model.named_buffers()):
        if name.endswith(("layer_scalar", "e_score_correction_bias", "std_bias", "std_scale")):
            buffer.add_(torch.randn_like(buffer), alpha=0.1)


def build(family, folder, *, seed=0, vocab_size=None, text=None, vision=None, spec=None):
    """Save a float32 model and its processor to `folder`; `vocab_size` adds rows that no token uses.

    `text` and `vision` change those parts' configurations.
    """
    spec = spec or SPECS[family]
    tokenizer = make_tokenizer(spec.tokens)
    if vocab_size is not None and vocab_size < len(tokenizer):
        raise ValueError(f"vocab_size must be at least the tokenizer's {len(tokenizer)}, got {vocab_size}")
    to_id = tokenizer.convert_tokens_to_ids
    ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    text = TEXT | spec.text | (text or {}) | ids
    text |= {"vocab_size": vocab_size or len(tokenizer), "tie_word_embeddings": spec.tied}
    if "hidden_size_per_layer_input" in text:
        text["vocab_size_per_layer_input"] = text["vocab_size"]
    # Config classes edit the dictionaries they are given.
    options = deepcopy({"text_config": text, "vision_config": spec.vision | (vision or {}), **spec.config})
    options |= {name: to_id(token) for name, token in spec.ids.items()}
    config = hf.AutoConfig.for_model(spec.model_type or family, tie_word_embeddings=spec.tied, **options)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = hf.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
        _randomize(model)
    stops = to_id(list(spec.tokens.stops))
    ids["eos_token_id"] = stops if len(stops) > 1 else stops[0]
    model.generation_config = hf.GenerationConfig(**ids)
    model.save_pretrained(folder)
    spec.processor(tokenizer=tokenizer, chat_template=spec.template).save_pretrained(folder)
    return folder


def stop_more_often(folder, mean_length):
    """Makes some bytes stop tokens, so that a random model's responses have geometric lengths of roughly this mean."""
    config, tokenizer = hf.GenerationConfig.from_pretrained(folder), hf.AutoTokenizer.from_pretrained(folder)
    rare = tokenizer.convert_tokens_to_ids(sorted(pre_tokenizers.ByteLevel.alphabet())[94:])  # past printable ASCII
    config.eos_token_id = rare[: len(tokenizer) // mean_length - 1]
    config.save_pretrained(folder)
    return str(folder)
