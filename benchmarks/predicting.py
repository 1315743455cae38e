"""Times `mmrl.predict` against a loop over transformers' `generate`, and measures its memory on many images.

    python benchmarks/predicting.py speed ROWS.jsonl [--rows 24]
    python benchmarks/predicting.py memory [--model FOLDER]

`speed` wants questions that share images, such as ChartQA's. `memory` makes its own images.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import PIL.Image
import torch
import transformers
from common import print_header, print_row

import mmrl
from mmrl.runs.files import read_json_lines

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
TOKENS = 16
BATCHES = (1, 8)


def generate(model, processor, rows, batch):
    """The usual loop, on one tile an image, as mmrl shows it."""
    responses = []
    for first in range(0, len(rows), batch):
        own = rows[first : first + batch]
        chats = [[{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": r["prompt"]}]}] for r in own]
        images = [[PIL.Image.open(row["images"][0]).convert("RGB")] for row in own]
        texts = processor.apply_chat_template(chats, add_generation_prompt=True)
        inputs = processor(text=texts, images=images, padding=True, padding_side="left", return_tensors="pt")
        written = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)[:, inputs["input_ids"].shape[1] :]
        responses += [text.strip() for text in processor.batch_decode(written, skip_special_tokens=True)]
    return responses


def speed(options):
    rows = read_json_lines(options.file)[: options.rows]
    rows = [{"prompt": row["prompt"], "images": [str(options.file.parent / row["images"][0])]} for row in rows]
    agent = mmrl.load_agent(options.model, device="cpu")
    policy = agent._policy
    model = transformers.AutoModelForImageTextToText.from_pretrained(options.model, dtype=policy.dtype)
    sides = {"mmrl": lambda own: [line["response"] for line in agent.predict(own, max_new_tokens=TOKENS)]}
    for batch in BATCHES:
        sides[f"generate, {batch} at a time"] = lambda own, n=batch: generate(model, policy.family.processor, own, n)
    print(f"{len(rows)} questions on {len({row['images'][0] for row in rows})} images, in {policy.dtype}")
    print_header("", "Seconds", "Responses equal to mmrl's")
    list(agent.predict([PIL.Image.new("RGB", (64, 64))], "?", max_new_tokens=2))  # which builds the CPU's kernel
    first = None
    for name, answer in sides.items():
        started = time.perf_counter()
        with torch.no_grad():
            responses = answer(rows)
        seconds, first = time.perf_counter() - started, first or responses
        print_row(name, f"{seconds:.1f}", sum(one == other for one, other in zip(first, responses, strict=True)))


def memory(options):
    print_header("Images", "Peak memory")
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "images")).mkdir()
        made, random = 0, np.random.default_rng(0)
        for count in (1_000, 10_000):
            for number in range(made, made := count):
                pixels = random.integers(0, 256, (16, 16, 3), dtype=np.uint8)
                PIL.Image.fromarray(pixels).resize((256, 256)).save(folder / f"{number}.jpg")
            out = Path(scratch, f"{count}.jsonl")
            words = [options.model, folder, "--prompt", "What is this?", "--out", out, "rollout.max_new_tokens=4"]
            subprocess.run([sys.executable, "-m", "mmrl", "predict", *words, *options.set], check=True, stdout=2)
            assert all(json.loads(line)["error"] is None for line in out.read_text().splitlines())
            print_row(f"{count:,}", f"{resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10:,} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("part", choices=["speed", "memory"])
    parser.add_argument("file", type=Path, nargs="?")
    parser.add_argument("--rows", type=int, default=24)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--set", nargs="*", default=[], metavar="key=value")
    options = parser.parse_args()
    {"speed": speed, "memory": memory}[options.part](options)
