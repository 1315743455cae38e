"""What sampling adds to the trainer's own tensors, at its fullest moment."""

from mmrl.models.decoding.loop import LEAST_ROOM_ON_A_CPU, LEAST_ROOM_ON_A_GPU
from mmrl.planning.activations import FLOAT, Activations, feature_bytes, mask_bytes, tower_forward
from mmrl.planning.weights import Parts
from mmrl.planning.workload import Batches, Workload

_LOGIT_BYTES, _SORTED_LOGIT_BYTES = 12, 28  # log-probs and probabilities; for top-p also their order and sums


def sampling_parts(work: Workload, batches: Batches) -> Parts:
    rows = min(batches.rows, work.requests)
    prompts = work.prompts(rows)
    if work.config.rollout.sampler == "vllm":  # it is given each image's features
        at_once = work.tower_tokens(prompts * work.lengths.images)
        return {"activations": tower_forward(work, at_once) + feature_bytes(work, at_once)}
    if not work.config.writes_text:
        return _acting(work, rows)
    moments = [_reading_images(work, prompts, rows), _prefill(work, prompts, rows, batches.tokens)]
    decoding = _decoding(work, prompts, rows)
    if work.on_gpu and work.shape.is_shared and work.config.rollout.cuda_graphs and rows < work.requests:
        # A graph keeps its logits' memory while waiting requests are read.
        moments = [own | {"logits": decoding.get("logits", 0)} for own in moments]
    return fullest([*moments, decoding])


def fullest(moments: list[Parts]) -> Parts:
    return max(moments, key=lambda parts: sum(parts.values()))


def _reading_images(work: Workload, prompts: int, rows: int) -> Parts:
    lengths = work.lengths
    waiting = prompts * lengths.images
    at_once = work.tower_tokens(waiting) if work.shape.reuses_features else waiting
    return {
        "cache": _held_while_reading(work, prompts, rows) if work.shape.is_shared and prompts > 1 else 0,
        "activations": tower_forward(work, at_once) + feature_bytes(work, lengths.images),
        "cast weights": _casts(work, "tower", "connector"),
    }


def _prefill(work: Workload, prompts: int, rows: int, budget: int) -> Parts:
    """The memory of reading prompts: a micro-batch at a time on the shared path, and all at once on the plain one."""
    lengths, is_shared = work.lengths, work.shape.is_shared
    tokens = prompts * lengths.prompt
    tokens = max(lengths.prompt, min(budget, tokens)) if is_shared else tokens
    language = Activations(work, work.shape.language, masked=0 if is_shared else lengths.prompt)
    inputs = feature_bytes(work, tokens * lengths.images // lengths.prompt) + mask_bytes(work, tokens // lengths.prompt)
    read, activations = _prompt_cache(work, tokens // lengths.prompt), language.forward(tokens) + inputs
    held = _held_while_reading(work, prompts, rows) if is_shared else 0
    # The batch's buffers are made after the first pass, and each pass's keys and values are then copied into them.
    is_only_pass = tokens >= prompts * lengths.prompt and rows >= work.requests
    if is_only_pass:
        held, activations = (held, 0) if held > activations else (0, activations)
    return {
        "cache": read + held,
        "activations": activations,
        "cast weights": _casts(work, "tower", "connector", "language"),
    }


def _held_while_reading(work: Workload, prompts: int, rows: int) -> int:
    """The batch's buffers. The answers' are still short, unless requests wait and join it later."""
    least = LEAST_ROOM_ON_A_GPU if work.on_gpu else LEAST_ROOM_ON_A_CPU
    return _batch_cache(work, prompts, rows, work.response if rows < work.requests else min(least, work.response))


def _batch_cache(work: Workload, prompts: int, rows: int, room: int) -> int:
    cache = work.shape.cache
    return _prompt_cache(work, prompts) + (rows - prompts) * cache.state_bytes + rows * room * cache.token_bytes


def _decoding(work: Workload, prompts: int, rows: int) -> Parts:
    """The memory at the moment when the last token of every answer is chosen."""
    shape, cache = work.shape, work.shape.cache
    widest = max(layer.token_bytes for layer in cache.layers)
    if shape.is_shared:  # one layer's keys and values are copied as the batch changes shape
        cached = _batch_cache(work, prompts, rows, work.response)
        states = 3 * rows * max(layer.state_bytes for layer in cache.layers)  # the old, the decayed and the new
        attending = max(rows * work.response * widest, states)
    else:  # one layer's are repeated for each head
        cached = rows * cache.sequence_bytes(work.sequence)
        attending = rows * work.sequence * 2 * work.value_bytes * max(layer.queries for layer in shape.language.layers)
    a_logit = _LOGIT_BYTES if work.config.rollout.top_p == 1 else _SORTED_LOGIT_BYTES
    logits = rows * shape.vocabulary * (2 * FLOAT if work.is_evaluation else a_logit)
    working = {"logits": logits} if logits > attending else {"activations": attending}
    return {"cache": cached, **working, "cast weights": _casts(work, "language")}


def _prompt_cache(work: Workload, prompts: int) -> int:
    return prompts * work.shape.cache.sequence_bytes(work.cached_prompt)


def _casts(work: Workload, *parts: str) -> int:
    """The bytes of autocast's cached weights. A copy of the policy is rounded already, but for a tied output layer."""
    shape = work.shape
    if work.value_bytes == FLOAT:
        return 0
    if work.shards_weights or work.config.rollout.staleness:
        return work.value_bytes * shape.trained_table * (shape.is_tied and "language" in parts)
    return work.value_bytes * sum(getattr(shape, part).weights.cast for part in parts)


def _acting(work: Workload, rows: int) -> Parts:
    """The memory of a robot's policy, which reads all its observations in one pass unless the model is frozen."""
    shape, lengths, robot = work.shape, work.lengths, work.config.robot
    rows = rows if shape.weights.trained or robot.has_tokens else 1
    tokens = rows * (lengths.prompt + work.action_tokens) * ("language" in robot.reads)
    reading = Activations(work, shape.language, masked=0 if shape.is_shared else lengths.prompt).forward(tokens)
    reading += feature_bytes(work, rows * lengths.images)
    parts = {"activations": max(reading, tower_forward(work, work.tower_tokens(rows * lengths.images)))}
    if shape.expert.layers:  # the prompt's keys and values, the expert's copy, and that copy with its own appended
        copies = 2 * Activations(work, shape.expert).value // work.value_bytes
        parts["cache"] = tokens * work.shape.cache.token_bytes * (1 + copies)
    if robot.head == "tokens":
        parts["cache"] = tokens * shape.cache.token_bytes
    return parts | {"cast weights": _casts(work, "tower", "connector", "language")}
