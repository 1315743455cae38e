"""Tiny random checkpoints of each model family, made offline from the family's real classes."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial

import torch
import transformers as hf
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

# Ġ and Ċ are the byte-level spellings of a space and a newline.
MERGES = [(word[:i], word[i]) for word in ("red", "blue", "ĊĊĊ") for i in range(1, len(word))]
MERGES += [("g", "re"), ("e", "n"), ("gre", "en"), ("Ġ", "red"), ("Ġ", "blue"), ("Ġ", "green")]


@dataclass(frozen=True)
class Tokens:
    named: dict  # tokenizer attribute -> special token
    stops: tuple
    unnamed: tuple = ()
    plain: tuple = ()  # whole tokens that `skip_special_tokens` keeps
    adds_bos: bool = False


@dataclass(frozen=True)
class Family:
    tokens: Tokens
    template: str
    processor: Callable  # takes `tokenizer` and `chat_template`
    text: dict
    vision: dict
    ids: dict  # config attribute -> token
    tied: bool
    config: dict = field(default_factory=dict)


SMOL_TOKENS = Tokens(
    {"bos_token": "<|im_start|>", "eos_token": "<end_of_utterance>", "pad_token": "<|im_end|>"}
    | {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"}
    | {"global_image_token": "<global-img>", "unk_token": "<|endoftext|>"},
    stops=("<end_of_utterance>",),
    unnamed=tuple(f"<row_{row}_col_{col}>" for row in range(1, 7) for col in range(1, 7)),
)
CHATML_NAMES = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
QWEN_STOPS = ("<|im_end|>", "<|endoftext|>")
QWEN_IDS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
QWEN_MARKERS = ("<|im_start|>", *QWEN_IDS.values())
INTERNVL_TOKENS = Tokens(
    CHATML_NAMES
    | {"start_image_token": "<img>", "end_image_token": "</img>"}
    | {"context_image_token": "<IMG_CONTEXT>", "video_token": "<video>"},
    stops=("<|im_end|>",),
    unnamed=("<|im_start|>",),
)
LLAVA_TOKENS = Tokens(
    {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "image_token": "<image>"},
    stops=("</s>",),
    adds_bos=True,
)
GEMMA_TOKENS = Tokens(
    {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>", "image_token": "<image_soft_token>"}
    | {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
    stops=("<eos>", "<end_of_turn>"),
    unnamed=("<start_of_turn>", "<end_of_turn>"),
    adds_bos=True,  # and the template writes one, so encoding rendered text naively gives two
)
GEMMA_IDS = {f"{name}_token_index": GEMMA_TOKENS.named[f"{name}_token"] for name in ("image", "boi", "eoi")}


def _template(image, turn, prompt, start=""):
    """Render `turn` for each message `m`, whose content with `image` for each image is `body(m)`.

    Newlines after a block tag must be Jinja strings, because transformers trims literal ones.
    """
    return (
        "{% macro body(m) %}{% if m.content is string %}{{ m.content }}{% else %}{% for b in m.content %}"
        "{{ '" + image + "' if b.type == 'image' else b.text }}{% endfor %}{% endif %}{% endmacro %}"
        f"{start}{{% for m in messages %}}{turn}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{prompt}{{% endif %}}"
    )


def _chatml(image, *, start="", last_reply="", prompt="", call=None):
    """With `call`, which renders the function `f`, it knows tools."""
    lead = "{{ '" + last_reply + "' if loop.last and m.role == 'assistant' else '' }}"
    turn = "<|im_start|>{{ m.role }}\n" + lead + "{{ body(m) }}"
    if call:
        start += "{% if tools %}<|im_start|>system\n<tools>{{ tools | tojson }}</tools><|im_end|>{{ '\n' }}{% endif %}"
        turn = (
            "{% if m.role == 'tool' %}<|im_start|>user\n<tool_response>{{ body(m) }}</tool_response>{% else %}"
            + turn
            + "{% for c in m.tool_calls %}{% set f = c.function %}<tool_call>\n"
            + call
            + "\n</tool_call>{% endfor %}{% endif %}"
        )
    return _template(image, turn + "<|im_end|>\n", "<|im_start|>assistant\n" + prompt, start)


JSON_CALL = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
XML_CALL = (
    "<function={{ f.name }}>{% for k, v in f.arguments | items %}{{ '\n' }}<parameter={{ k }}>\n"
    "{{ v if v is string else v | tojson }}\n</parameter>{% endfor %}{{ '\n' }}</function>"
)
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
QWEN2_TEMPLATE = _chatml(
    QWEN_IMAGE,
    start="{% if messages[0].role != 'system' %}"
    "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n{% endif %}",
)
# Earlier replies lose their think block, so a longer conversation does not extend a shorter one.
NO_THOUGHT = "<think>\n\n</think>\n\n"
QWEN3_5_TEMPLATE = _chatml(
    QWEN_IMAGE,
    last_reply=NO_THOUGHT,
    prompt="{{ '<think>\n' if enable_thinking else '" + NO_THOUGHT + "' }}",
    call=XML_CALL,
)
SMOL_TEMPLATE = _template(
    "<image>",
    "{{ m.role | capitalize }}:{{ '' if body(m).startswith('<image>') else ' ' }}{{ body(m) }}<end_of_utterance>\n",
    "Assistant:",
    start="<|im_start|>",
)
# LLaVA 1.5 puts a turn's images before its text and closes a turn with a space, not a token.
LLAVA_TEMPLATE = _template(
    "<image>",
    "{{ '' if m.role == 'system' else m.role | upper ~ ': ' }}"
    "{{ '<image>\n' * body(m).count('<image>') }}{{ body(m).replace('<image>', '') ~ ' ' }}",
    "ASSISTANT:",
)
# Gemma has no system turn: that text opens the first user turn.
GEMMA_TEMPLATE = _template(
    "<start_of_image>",
    "{% if m.role != 'system' %}<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
    "{{ body(messages[0]) ~ '\n\n' if loop.index == 2 and messages[0].role == 'system' else '' }}"
    "{{ body(m) | trim }}<end_of_turn>\n{% endif %}",
    "<start_of_turn>model\n",
    start="{{ bos_token }}",
)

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


def _smol(name):
    return Family(
        SMOL_TOKENS,
        SMOL_TEMPLATE,
        partial(_smol_processor, name),
        text={"model_type": "llama"},
        vision=VIT | {"image_size": 64, "patch_size": 8},
        ids={"image_token_id": "<image>", "pad_token_id": "<|im_end|>"},
        tied=False,
        config={"scale_factor": 2},
    )


def _qwen(name, patch, template, text, vision, plain=()):
    return Family(
        Tokens(CHATML_NAMES, QWEN_STOPS, QWEN_MARKERS, plain),
        template,
        partial(_qwen_processor, name, patch),
        text=text,
        vision=vision | {"depth": 2, "num_heads": 2, "patch_size": patch},
        ids=QWEN_IDS,
        tied=True,
    )


SPECS = {
    "smolvlm": _smol("SmolVLM"),
    "idefics3": _smol("Idefics3"),
    "qwen2_vl": _qwen(
        "Qwen2VL",
        14,
        QWEN2_TEMPLATE,
        text={"rope_parameters": MROPE},
        vision={"embed_dim": 32, "hidden_size": WIDTH, "mlp_ratio": 2},
    ),
    "qwen2_5_vl": _qwen(
        "Qwen2_5_VL",
        14,
        QWEN2_TEMPLATE,
        text={"rope_parameters": MROPE},
        vision=QWEN_VIT | {"window_size": 56, "fullatt_block_indexes": [1]},
    ),
    "qwen3_vl": _qwen(
        "Qwen3VL",
        16,
        _chatml(QWEN_IMAGE, call=JSON_CALL),
        text={"head_dim": 16, "rope_parameters": INTERLEAVED_MROPE},
        vision=QWEN3_VIT | {"deepstack_visual_indexes": [0, 1]},
        plain=("<think>", "</think>", "<tool_call>", "</tool_call>"),
    ),
    "internvl": Family(
        INTERNVL_TOKENS,
        _chatml("<IMG_CONTEXT>\n"),
        _internvl_processor,
        text={"model_type": "qwen2"},
        vision=VIT_56 | {"attention_bias": True},
        ids={"image_token_id": "<IMG_CONTEXT>"},
        tied=False,
        config={"image_seq_length": 4},
    ),
    "llava": Family(
        LLAVA_TOKENS,
        LLAVA_TEMPLATE,
        _llava_processor,
        text={"model_type": "llama"},
        vision=VIT_56 | {"model_type": "clip_vision_model"},
        ids={"image_token_index": "<image>"},
        tied=False,
        config={"image_seq_length": 16, "vision_feature_layer": -2},
    ),
    "gemma3": Family(
        GEMMA_TOKENS,
        GEMMA_TEMPLATE,
        _gemma_processor,
        text={"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 16}
        | {"layer_types": ["sliding_attention", "full_attention"]},
        vision=VIT_56 | {"vision_use_head": False},
        ids=GEMMA_IDS,
        tied=True,
        config={"mm_tokens_per_image": 4},
    ),
    "qwen3_5": _qwen(
        "Qwen3VL",
        16,
        QWEN3_5_TEMPLATE,
        text={"head_dim": 32, "rope_parameters": INTERLEAVED_MROPE | {"partial_rotary_factor": 0.5}}
        | {"layer_types": ["linear_attention", "full_attention"]}
        | {"linear_key_head_dim": 16, "linear_num_key_heads": 2}
        | {"linear_value_head_dim": 16, "linear_num_value_heads": 4},
        vision=QWEN3_VIT,
        plain=("<think>", "</think>", "<tool_call>", "</tool_call>"),
    ),
}
FAMILIES = tuple(SPECS)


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


def build(family, folder, *, seed=0, vocab_size=None, text=None, vision=None):
    """Save a float32 model and its processor to `folder`; `vocab_size` adds rows that no token uses.

    `text` and `vision` change those parts' configurations.
    """
    spec = SPECS[family]
    tokenizer = make_tokenizer(spec.tokens)
    if vocab_size is not None and vocab_size < len(tokenizer):
        raise ValueError(f"vocab_size must be at least the tokenizer's {len(tokenizer)}, got {vocab_size}")
    to_id = tokenizer.convert_tokens_to_ids
    ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    text = TEXT | spec.text | (text or {}) | ids
    text |= {"vocab_size": vocab_size or len(tokenizer), "tie_word_embeddings": spec.tied}
    # Config classes edit the dictionaries they are given.
    options = deepcopy({"text_config": text, "vision_config": spec.vision | (vision or {}), **spec.config})
    options |= {name: to_id(token) for name, token in spec.ids.items()}
    config = hf.AutoConfig.for_model(family, tie_word_embeddings=spec.tied, **options)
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
