"""How vLLM serves an export: with a chat template that asks each question as training did."""

import json
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

import PIL.Image
import torch

from mmrl.config.schema import Config, ModelConfig
from mmrl.errors import InputError
from mmrl.log import log
from mmrl.models.lora import vision_lora_layers
from mmrl.models.policy import Policy
from mmrl.models.renderer import IN_PIXELS
from mmrl.models.sizes import LORA_RANKS
from mmrl.runs.export.fitting import ServerSize
from mmrl.runs.export.rounding import TOLERATED_LOSS, share_lost
from mmrl.runs.prompting import Prompting
from mmrl.types import Task, Text

TEMPLATE = "serving.jinja"  # not the model's own, which `load_agent` and further training would then apply twice
BASE = "base"  # the folder, within an unmerged adapter's, of the model that it adapts
SERVED_NAME = "trained"  # by which a request asks for that adapter
_MARK = re.compile("\ue002(\\w+)\ue003")
_PREAMBLE = """\
{%- set asked = messages[-1].content -%}
{%- set asked = [{"type": "text", "text": asked}] if asked is string else asked -%}
{%- set prompt = asked | selectattr("type", "eq", "text") | map(attribute="text") | join("\\n") | trim -%}
{%- set media = asked | rejectattr("type", "eq", "text") | list -%}
"""
_AS_STRINGS = """\
{%- set plain = namespace(messages=[]) -%}
{%- for turn in messages -%}
{%- set text = turn.content if turn.content is string else (turn.content or []) | map(attribute="text") | join -%}
{%- set plain.messages = plain.messages + [dict(turn, content=text)] -%}
{%- endfor -%}
{%- set messages = plain.messages -%}"""  # as a text-only model's template takes them
_WITH_BEGUN_REPLY = "{{% set chat %}}{template}{{% endset %}}{{{{ chat[: chat | length - {by_template}] ~ {begun} }}}}"


@dataclass(frozen=True)
class Server:
    """The `vllm serve` command of an export."""

    config: Config
    dtype: str
    max_tokens: int  # without it, vLLM wants room for the model's own longest sequence, often 262,144 tokens
    size: ServerSize | None = None  # if the card that trained it is known
    adapter: str | None = None  # the folder within the export of one that is served unmerged, on its `BASE`

    def command(self, export: Path) -> str:
        model = export if self.adapter is None else export / self.adapter / BASE
        words = ["vllm", "serve", str(model), "--host", "127.0.0.1", "--dtype", self.dtype]
        words += ["--max-model-len", str(self.max_tokens), *(self.size.flags if self.size else ())]
        if self.adapter is not None:
            rank = next(rank for rank in LORA_RANKS if rank >= self.config.model.lora_rank)
            words += ["--served-model-name", "base", "--enable-lora", "--max-lora-rank", str(rank)]
            words += ["--lora-modules", json.dumps({"name": SERVED_NAME, "path": str(export / self.adapter)})]
        words += ["--trust-remote-code"] if self.config.model.trust_remote_code else []
        words += ["--chat-template", str(export / TEMPLATE), "--chat-template-content-format", "openai"]
        greedy = json.dumps({"temperature": 0, "max_new_tokens": self.config.limits.max_new_tokens})
        return shlex.join([*words, "--override-generation-config", greedy])


def can_serve_unmerged(policy: Policy, model: ModelConfig, dtype: str) -> bool:
    """Whether vLLM can serve the LoRA layers. Those outside the language model must survive merging."""
    if model.language != "lora" or model.lora_variant == "dora" or model.lora_rank > LORA_RANKS[-1]:
        return False
    others = set(vision_lora_layers(policy.family).values())
    return not others or share_lost(policy.model, getattr(torch, dtype), merging=others) <= TOLERATED_LOSS


def serving_template(policy: Policy, prompting: Prompting) -> str | None:
    """The model's chat template, after lines that apply the run's prompts. Columns are template kwargs."""
    renderer = policy.renderer
    fitting = [_AS_STRINGS] * (not renderer.sees_images) + ["{{- bos_token -}}"] * renderer.adds_bos
    own = renderer.template.with_defaults
    if prompting.reply_start:
        own = _WITH_BEGUN_REPLY.format(
            template=own.removesuffix("\n"),  # as Jinja does at a template's end
            by_template=len(renderer.template.markup.to_native(renderer.template.usual_start)),
            begun=_quoted(renderer.after_template(prompting.reply_start)),
        )
    if prompting.by_agent:  # whose chats are shown as they are sent, as in training
        return "\n".join([*fitting, own])
    if (task := _with_marks(prompting)) is None:
        log.warning("The run's prompt template does more than fill text in, so only `load_agent` can apply it.")
        return None
    rewording = task.spatial and isinstance(policy.family.coordinates, int)
    filters = "".join(f" | replace({_quoted(words)}, {_quoted(renderer.unit)})" for words in IN_PIXELS if rewording)

    def content(text: str) -> str:
        return f'[{{"type": "text", "text": ({_expression(text)}){filters}}}]'

    parts = " + ".join(content(part.text) if isinstance(part, Text) else "media" for part in task.prompt.parts)
    lines = [f'{{%- set messages = messages[:-1] + [{{"role": "user", "content": {parts}}}] -%}}']
    for system in task.history:
        turn = f'{{"role": "system", "content": {content(system.text)}}}'
        lines.append(f'{{%- set messages = messages if messages[0].role == "system" else [{turn}] + messages -%}}')
    return _PREAMBLE + "\n".join([*lines, *fitting, own])


def _with_marks(prompting: Prompting) -> Task | None:
    """A task with a mark in the place of each value, unless other values would change more than the marks."""
    names, image = ["prompt", *prompting.columns], PIL.Image.new("RGB", (64, 64))
    try:
        marked = prompting.task({name: f"\ue002{name}\ue003" for name in names} | {"images": [image]})
        values = {name: f"Is {number} a Long, long way Off?" for number, name in enumerate(names)}
        filled = prompting.task(values | {"images": [image]})
    except InputError:
        return None
    is_plain = _MARK.sub(lambda found: values.get(found[1], ""), marked.prompt.text) == filled.prompt.text
    return marked if is_plain and all(name.isidentifier() for name in names) else None


def _expression(text: str) -> str:
    pieces = _MARK.split(text)
    pieces[::2] = map(_quoted, pieces[::2])
    return " ~ ".join(pieces)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
