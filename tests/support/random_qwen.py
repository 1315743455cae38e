"""Saves a model of Qwen2.5-VL-3B's shape with random weights, for timing: python -m tests.support.random_qwen FOLDER"""

import sys

import torch
import transformers as hf

from tests.support.tiny_models import SPECS, make_tokenizer

VOCABULARY = 151_936
TEXT = {"hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36, "vocab_size": VOCABULARY}
TEXT |= {"num_attention_heads": 16, "num_key_value_heads": 2, "max_position_embeddings": 128_000}
TEXT |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}}
VISION = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "out_hidden_size": 2048}
VISION |= {"window_size": 112, "fullatt_block_indexes": [7, 15, 23, 31], "tokens_per_second": 2}


def save(folder):
    spec = SPECS["qwen2_5_vl"]
    tokenizer = make_tokenizer(spec.tokens, filler=VOCABULARY - len(make_tokenizer(spec.tokens)))
    ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    media = {name: tokenizer.convert_tokens_to_ids(token) for name, token in spec.ids.items()}
    config = hf.Qwen2_5_VLConfig(text_config=TEXT | ids, vision_config=VISION, tie_word_embeddings=True, **media)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = hf.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    # A trained model knows better than to write these.
    model.generation_config = hf.GenerationConfig(**ids, suppress_tokens=list(media.values()))
    model.save_pretrained(folder)
    spec.processor(tokenizer=tokenizer, chat_template=spec.template).save_pretrained(folder)


if __name__ == "__main__":
    save(sys.argv[1])
