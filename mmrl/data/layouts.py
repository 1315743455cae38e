"""The row layouts of mmrl and six other trainers, and how to tell them apart."""

from collections.abc import Set
from dataclasses import dataclass, replace

from mmrl.columns import Row
from mmrl.data.chat import is_chat
from mmrl.data.slots import Markers
from mmrl.modalities import row_modalities

_ALWAYS_MEDIA = [modality for modality in row_modalities().values() if not modality.column_may_hold_text]
FILE_KEYS = tuple(key for modality in _ALWAYS_MEDIA for key in modality.columns)
SYSTEM_KEYS = ("system", "system_prompt")
SOURCE_KEYS = ("source", "data_source")
CHAT_KEYS = ("messages", "conversations", "conversation")
PROMPT_KEYS = (*CHAT_KEYS, "query", "prompt", "instruction", "question", "problem", "input")  # of any layout
_LABELS = ("answer", "solution", "ground_truth")
_REPLIES = ("response", "output", "completion")

# VLM-R1's `accu_reward_method`
REWARD_METHODS = {
    "mcq": "choice",
    "yes_no": "match",
    "all_match": "match",
    "math": "math",
    "llm": "judge",
    **dict.fromkeys(("map", "od_ap", "od_ap50", "odlength", "weighted_sum"), "detection"),
}


@dataclass(frozen=True)
class Layout:
    """The keys under which one trainer keeps a row's fields. Of each tuple, the first with a value is taken."""

    owner: str
    prompts: tuple[str, ...]
    labels: tuple[str, ...] = _LABELS
    replies: tuple[str, ...] = ()  # the last assistant turn, in rows that are not chats
    markers: Markers = "counted"
    alpaca: bool = False  # `input` follows `instruction`, `history` lists earlier exchanges, `<img>` holds a file


LAYOUTS = {
    "mmrl": Layout("mmrl's", ("prompt",), labels=("answer",)),
    "trl": Layout("TRL's", ("prompt", "messages"), replies=("completion",), markers="text"),
    "easyr1": Layout("EasyR1's", ("problem", "prompt")),
    "verl": Layout("verl's", ("prompt",), labels=("reward_model.ground_truth", *_LABELS)),
    "vlm_r1": Layout("VLM-R1's", ("conversations",), labels=("solution",), markers="deleted"),
    "ms_swift": Layout(
        "ms-swift's",
        PROMPT_KEYS,
        labels=(*_LABELS, "answers", "answer_key", "target", "targets"),
        replies=_REPLIES,
        alpaca=True,
    ),
    "llama_factory": Layout("LLaMA-Factory's", (*CHAT_KEYS, "instruction"), replies=("output",), alpaca=True),
}
# ms-swift also answers from these. They are as often a passage to read, so they count only where nothing else does.
LAST_RESORTS = ("text", "content")
KNOWN_KEYS = {
    *("id", "verifier", "demonstration", "reward_model", "extra_info", "ability", "accu_reward_method"),
    *(*FILE_KEYS, *SYSTEM_KEYS, *SOURCE_KEYS, "history", "objects", "evidence"),
    *(key for modality in _ALWAYS_MEDIA for key in modality.setting_columns),
    *(key for layout in LAYOUTS.values() for key in (*layout.prompts, *layout.labels, *layout.replies)),
}

_SWIFT = LAYOUTS["ms_swift"]
_SWIFT_OR_LLAMA_FACTORY = replace(_SWIFT, owner="ms-swift's or LLaMA-Factory's")
_TRL_OR_SWIFT = replace(_SWIFT, owner="TRL's or ms-swift's")
_NO_PROMPT = replace(LAYOUTS["mmrl"], labels=_SWIFT.labels, replies=_REPLIES)
# Without verl's other keys its chats look like TRL's, so a marker for each medium is taken at its word.
_LIKE_TRL = replace(LAYOUTS["trl"], markers="if_matching")


def find_layout(name: str, row: Row, columns: Set[str]) -> Layout:
    """The named layout, or the row's. `columns` are the source's, so a row without an answer is read as the rest."""
    if name != "auto":
        return LAYOUTS[name]
    if (prompt := row.get("prompt")) is not None:
        if "reward_model" in row:
            return LAYOUTS["verl"]
        if is_chat(prompt):
            return _LIKE_TRL
        if "answer" in columns or columns.isdisjoint(_SWIFT.labels + _SWIFT.replies):
            return LAYOUTS["mmrl"]
        return _SWIFT if columns.isdisjoint(("solution", "ground_truth", "completion")) else _TRL_OR_SWIFT
    key = row.first(PROMPT_KEYS)
    if key == "conversations":
        is_vlm_r1 = "accu_reward_method" in columns or ("image" in columns and "images" not in row)
        return LAYOUTS["vlm_r1" if is_vlm_r1 else "llama_factory"]
    if key == "messages" and columns.isdisjoint(("solution", "objects")):
        return _SWIFT_OR_LLAMA_FACTORY
    if key == "problem":
        return LAYOUTS["easyr1"]
    return _SWIFT if key else _NO_PROMPT
