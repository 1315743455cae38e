"""An export's model card. It names no folder of the machine that trained it."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from mmrl.config.schema import Config
from mmrl.config.stages import plan_stages
from mmrl.runs import files
from mmrl.runs.export.serving import BASE, SERVED_NAME, Server
from mmrl.runs.folder import RunFolder
from mmrl.runs.verdict import describe_tasks

_FRAMES = {"pixels": "pixels of the upright image", "resized": "pixels of the image as the processor resizes it"}


def model_card(
    folder: RunFolder, config: Config, manifest: Mapping[str, Any], server: Server | None, has_base: bool
) -> str:
    """The export's README. An adapter `has_base` if the model that it adapts lies in its folder."""
    name, is_adapter = config.model.name, "base" in manifest
    on_hub = not Path(name).is_absolute()
    pipeline = "image-text-to-text" if manifest["max_pixels"] else "text-generation"
    header = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "robotics" if config.robot.head else pipeline,
        "tags": ["mmrl", "reinforcement-learning"],
        **({"base_model": name} if on_hub else {}),
    }
    plans = [plan for plan in plan_stages(config) if plan.first_step <= max(manifest["step"], 1)]
    methods = ", then ".join(plan.config.algorithm.name for plan in plans)
    base = _code(name if on_hub else Path(name).name)
    paragraphs = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        f"# {base}, fine-tuned with mmrl",
        f"{'An adapter' if is_adapter else 'A merged model'} after {manifest['step']} steps of {methods}. "
        "The base model's licence and limits still apply.",
        *_results(folder, manifest["step"]),
        *_use(config, manifest, server, has_base),
        *_inputs(config, manifest),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _results(folder: RunFolder, step: int) -> Iterator[str]:
    yield "## Results"
    evaluations = folder.evaluations()
    if step not in evaluations:
        yield "This checkpoint was not evaluated."
        return
    summary = files.read_json(folder.summary_file) if folder.summary_file.exists() else {}
    rows = {
        "Untrained": evaluations.get(0),
        "This model": evaluations[step],
        "This model, with the media exchanged among tasks": evaluations[step].get("exchanged"),
        "Input-blind": summary.get("baseline"),
    }
    lines = ["| Policy | Held-out score | 95% interval | Tasks |", "| --- | --- | --- | --- |"]
    for label, result in ((label, result) for label, result in rows.items() if result):
        low, high = result["interval"]
        lines.append(f"| {label} | {result['score']:.3f} | {low:.3f} to {high:.3f} | {describe_tasks(result)} |")
    yield "\n".join(lines)
    if seen := sum(bool(row.get("trained_on")) for row in folder.predictions(step)):
        yield f"{seen} of these tasks share their media, prompt or group with training rows, so the scores flatter."


def _use(config: Config, manifest: Mapping[str, Any], server: Server | None, has_base: bool) -> Iterator[str]:
    first = config.source_settings()[0]
    acts = config.robot.head or first.env.name or manifest["prompting"]["actions"]
    answer = 'agent.answer("?", images=["a.png"])' if manifest["max_pixels"] else 'agent.answer("?")'
    call = 'agent.reset("The task")\naction = agent.act(observation)' if acts else answer
    code = f', family="file.py:{manifest["family"]}"' if manifest["family"] else ""
    code += ", trust_remote_code=True" * manifest["remote_code"]
    yield "## Use"
    yield _block(f'import mmrl\n\nagent = mmrl.load_agent("path/to/this/folder"{code})\n{call}', "python")
    if sources := manifest.get("source_prompting"):
        yield (
            f"Its sources are asked in different ways: {', '.join(map(_code, sources))}. Choose one with "
            "`agent.for_source(NAME)`. The default, and what a server and this card show, is the first one's."
        )
    if config.robot.head:
        yield "The action head is in `action_head.safetensors`, and its units and statistics are in `robot.json`."
    if has_base:
        yield (
            f"Merging into half precision would round part of the update away, so the adapter is kept apart from the "
            f'model in `{BASE}`. With PEFT, load that folder and call `PeftModel.from_pretrained(model, ".")`.'
        )
    if server:
        yield "From this folder, vLLM serves it with the inputs that are described below:"
        yield _block(server.command(Path()), "bash")
    if server and server.adapter is not None:
        yield f"Requests must ask for the model `{SERVED_NAME}`. One that names none is answered without the adapter."
    if server and (acts or first.tools.use):
        yield "A server answers single turns. It carries out no action or call, and describes none to the model."


def _inputs(config: Config, manifest: Mapping[str, Any]) -> Iterator[str]:
    prompting, frame = manifest["prompting"], manifest["coordinates"]
    yield "## Inputs"
    most = manifest["max_pixels"]
    yield f"Images are turned upright, and shrunk to at most {most} pixels." if most else "The model reads only text."
    if most and not config.robot.head:
        counted = _FRAMES.get(frame, f"from 0 to {frame} along each side")
        yield f"The model's boxes and points count {counted}. `load_agent` converts them to the image's own pixels."
        if manifest.get("shape_syntax") == "gemma4":
            yield "The model writes a `box_2d` as [y1, x1, y2, x2], and `load_agent` puts x first."
    for label, key in (("The system prompt:", "system_prompt"), ("The template of each prompt:", "template")):
        if prompting[key]:
            yield label
            yield _block(prompting[key], "text")


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _block(text: str, language: str) -> str:
    return f"{_fence(text, 3)}{language}\n{text}\n{_fence(text, 3)}"


def _code(text: str) -> str:
    return f"{_fence(text, 1)} {' '.join(text.split())} {_fence(text, 1)}"
