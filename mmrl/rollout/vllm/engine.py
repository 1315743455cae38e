"""The vLLM engine. It runs on one thread of its own, and batches the requests of all callers."""

import gc
import json
import shutil
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors.torch import save_file
from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.inputs import mm_input, tokens_input
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalBatchedField, MultiModalFieldElem, MultiModalKwargsItem, PlaceholderRange
from vllm.sampling_params import RequestOutputKind
from vllm.usage.usage_lib import UsageContext

from mmrl.errors import InputError, RunError
from mmrl.rollout.vllm import hooks
from mmrl.rollout.vllm.messages import (
    Answer,
    Claim,
    Commit,
    Completion,
    Distribution,
    EngineSpec,
    Generate,
    Load,
    Message,
    Prompt,
    Sleep,
    Tensors,
)

Result = TypeVar("Result")
_PARTS = ("weights", "kv_cache")
_TAKEN = (
    "The vLLM server no longer holds this run's weights: it was restarted, or another run has taken it. "
    "Give each run a server of its own, and the same command resumes this one."
)


def inspect_model(arguments: Mapping[str, Any]) -> Any:
    """vLLM's config for the model, for which it reads no weights. It raises what a start would."""
    return EngineArgs(**arguments).create_model_config()


class Engine:
    """A vLLM engine in this process, which takes weights from a trainer and answers its prompts."""

    def __init__(self, arguments: Mapping[str, Any], shape: EngineSpec) -> None:
        self._shape, self._thread = shape, ThreadPoolExecutor(1, "mmrl-vllm")
        self._llm = self._thread.submit(
            LLMEngine.from_engine_args, EngineArgs(**arguments), UsageContext.LLM_CLASS
        ).result()
        self._adapters, self._adapter = tempfile.TemporaryDirectory(prefix="mmrl-adapters-"), None
        self._numbers = count(1)
        self._run: str | None = None
        self._committed: Commit | None = None
        self._generation = 0  # of what is cached
        self._asleep: set[str] = set()  # the parts that are not on the GPU
        self._waiting: dict[str, Future[Any]] = {}
        self.failure: RunError | None = None

    def call(self, message: Message, tensors: Tensors) -> list[Answer]:
        if not isinstance(message, Generate):
            self._do(partial(self._change, message, tensors))
            return []
        distribution, started = self._do(partial(self._start, message, tensors))
        return [
            _answer([future.result() for future in futures], _remaining(distribution, prompt))
            for prompt, futures in zip(message.prompts, started, strict=True)
        ]

    def close(self) -> None:
        self._thread.submit(self._shut_down).result()
        self._thread.shutdown()
        self._adapters.cleanup()

    def _do(self, work: Callable[[], Result]) -> Result:
        return self._thread.submit(self._guarded, work).result()

    def _guarded(self, work: Callable[[], Result]) -> Result:
        """Runs `work`. An error inside vLLM leaves it in no known state, so every later call raises it too."""
        if self.failure is None:
            try:
                return work()
            except (InputError, RunError):
                raise
            except Exception as error:
                advice = "If memory ran out, set vllm.memory to a smaller share. The same command resumes the run."
                self.failure = RunError(f"vLLM failed with {type(error).__name__}: {error!s:.1000}\n{advice}")
                self.failure.__cause__ = error
                self._drop_requests(self.failure)
        raise self.failure

    # Weights

    def _change(self, message: Claim | Load | Commit | Sleep, tensors: Tensors) -> None:
        if isinstance(message, Claim):
            if not self._shape.can_serve(message.shape):
                raise InputError(
                    f"The vLLM server was started for {self._shape}. This run needs {message.shape}. "
                    "Give `mmrl serve` the run's recipe and overrides, and set model.dtype in both."
                )
            self._run = message.run
        if message.run != self._run:
            raise RunError(_TAKEN)
        self._committed = None
        self._drop_requests(RunError(_TAKEN))
        if isinstance(message, Sleep):
            self._sleep(message.level)
        elif isinstance(message, Load):
            self._wake("weights")
            self._llm.collective_rpc(hooks.load, args=(dict(tensors),))
        elif isinstance(message, Commit):
            self._wake("weights")
            self._replace_adapter(tensors, message.lora_scale)
            self._llm.collective_rpc(hooks.patch_model, args=(message.distribution,))
            self._clear_caches()
            self._wake("kv_cache")  # last, so that its room serves the weights on their way
            self._committed = message

    def _sleep(self, level: int) -> None:
        # On a GPU it schedules a pass ahead, so one may be under way. Only without that reset does it finish it first.
        self._llm.sleep(level, reset_connector=False)
        self._asleep = set(_PARTS)

    def _wake(self, part: str) -> None:
        if part in self._asleep:
            torch.cuda.empty_cache()  # vLLM maps its memory past torch's allocator, which must first let go of it
            self._llm.wake_up([part])
            self._asleep.remove(part)

    def _replace_adapter(self, weights: Tensors, scale: float) -> None:
        """Loads new LoRA weights under a new id, since vLLM never reloads an id that it knows."""
        if self._adapter is not None:
            self._llm.remove_lora(self._adapter.lora_int_id)
            shutil.rmtree(self._adapter.lora_path)
            self._adapter = None
        if not weights:
            return
        number = next(self._numbers)
        (folder := Path(self._adapters.name, str(number))).mkdir()
        rank = next(len(weight) for name, weight in weights.items() if ".lora_A." in name)
        targets = sorted({name.split(".")[-3] for name in weights})
        settings = {"r": rank, "lora_alpha": scale * rank, "target_modules": targets}
        (folder / "adapter_config.json").write_text(json.dumps(settings))
        save_file(dict(weights), folder / "adapter_model.safetensors")
        self._adapter = LoRARequest(f"policy-{number}", number, str(folder))
        self._llm.add_lora(self._adapter)

    def _clear_caches(self) -> None:
        """Resets the caches, and salts later keys too: vLLM may decline while it holds a finished request's blocks."""
        self._llm.reset_prefix_cache()
        self._llm.reset_mm_cache()
        self._llm.reset_encoder_cache()
        self._generation += 1

    # Sampling

    def _start(self, message: Generate, features: Tensors) -> tuple[Distribution, list[list[Future[Any]]]]:
        held = self._committed
        if held is None or (held.run, held.sync) != (message.run, message.sync):
            raise RunError(_TAKEN)
        needed = max((len(prompt.tokens) + prompt.max_tokens for prompt in message.prompts), default=0)
        if needed > (room := self._llm.model_config.max_model_len):
            raise RunError(
                f"A prompt and its response may take {needed} tokens, and vLLM was started with room for {room}. "
                "Start it with this run's data.max_prompt_tokens, or raise max_model_len in vllm.options."
            )
        if not self._waiting:
            self._thread.submit(self._guarded, self._step)
        started = []
        for prompt in message.prompts:
            shared = self._input(prompt, features)
            settings = (_sampling(_remaining(held.distribution, prompt), prompt.max_tokens, s) for s in prompt.seeds)
            started.append([self._add(shared, own) for own in settings])
        return held.distribution, started

    def _input(self, prompt: Prompt, features: Tensors) -> Any:
        """A prompt in the form that vLLM's own processing ends in, so that it does none."""
        salt = str(self._generation)
        if not prompt.media:
            return tokens_input(prompt.tokens, cache_salt=salt)
        items = [{"features": _field(features[key])} for key, _ in prompt.media]
        if prompt.positions:
            items[0]["positions"] = _field(torch.tensor(prompt.positions, device="cpu"), keep_on_cpu=True)
        # The prefix cache knows nothing of positions, and the same frames may be shown at other times.
        keys = [f"{salt} {key} {[axis[slots[0]] for axis in prompt.positions or []]}" for key, slots in prompt.media]
        return mm_input(
            prompt.tokens,
            {"image": [MultiModalKwargsItem(item) for item in items]},
            {"image": keys},
            {"image": [_placeholder(slots) for _, slots in prompt.media]},
            cache_salt=salt,
        )

    def _add(self, prompt: Any, settings: Any) -> Future[Any]:
        """Adds one completion as a request with its own seed. The prefix cache computes a group's prompt once."""
        name = str(next(self._numbers))
        try:
            self._llm.add_request(name, prompt, settings, lora_request=self._adapter)
        except VLLMValidationError as error:
            raise RunError(f"vLLM refused a prompt: {error} Its settings go in vllm.options.") from error
        self._waiting[name] = Future()
        return self._waiting[name]

    def _step(self) -> None:
        """Runs one engine step and queues the next, so that other calls take their turn in between."""
        for output in self._llm.step() if self._waiting else ():
            if output.finished and output.request_id in self._waiting:
                self._waiting.pop(output.request_id).set_result(output)
        if self._waiting:
            self._thread.submit(self._guarded, self._step)

    def _drop_requests(self, reason: RunError) -> None:
        dropped, self._waiting = self._waiting, {}
        for future in dropped.values():
            future.set_exception(reason)
        if dropped and self.failure is None:
            self._llm.abort_request(list(dropped))

    def _shut_down(self) -> None:
        self._drop_requests(RunError("vLLM was shut down."))
        with suppress(RuntimeError):  # on CUDA, freeing memory that sleeps would unmap it twice
            for part in _PARTS:
                self._wake(part)
        if self._llm.vllm_config.parallel_config.distributed_executor_backend == "external_launcher":
            self._llm.engine_core._finalizer.detach()  # a full shutdown would destroy the ranks' process group
            self._llm.model_executor.shutdown()
            gc.unfreeze()
        else:
            self._llm.engine_core.shutdown()
        del self._llm


def _field(tensor: torch.Tensor, keep_on_cpu: bool = False) -> Any:
    return MultiModalFieldElem(tensor, MultiModalBatchedField(keep_on_cpu=keep_on_cpu))


def _placeholder(slots: list[int]) -> Any:
    """An image's range in the prompt. Tokens that mark its tiles may stand between its slots."""
    span = torch.arange(slots[0], slots[-1] + 1, device="cpu")
    return PlaceholderRange(
        slots[0], len(span), None if len(span) == len(slots) else torch.isin(span, span.new_tensor(slots))
    )


def _remaining(distribution: Distribution, prompt: Prompt) -> Distribution:
    """The settings for the rest of a response, whose begun tokens count towards its least length."""
    return distribution.model_copy(update={"min_tokens": max(0, distribution.min_tokens - prompt.begun)})


def _sampling(distribution: Distribution, limit: int, seed: int | None) -> Any:
    """vLLM draws by the seed and the token's position, so a response that goes on keeps its seed."""
    carriers = [hooks.carrier_token(distribution)] if distribution.min_tokens else None
    return SamplingParams(
        temperature=0 if seed is None else 1,
        top_p=distribution.top_p,
        seed=seed,
        max_tokens=limit,
        min_tokens=min(distribution.min_tokens, limit),
        stop_token_ids=list(distribution.stops),
        ignore_eos=True,
        logprobs=None if carriers else 0,
        logprob_token_ids=carriers,
        detokenize=False,
        output_kind=RequestOutputKind.FINAL_ONLY,
    )


def _answer(outputs: list[Any], distribution: Distribution) -> Answer:
    return Answer(prompt=outputs[0].prompt_token_ids, completions=[_completion(own, distribution) for own in outputs])


def _completion(output: Any, distribution: Distribution) -> Completion:
    (own,) = output.outputs
    if own.finish_reason not in ("stop", "length"):
        raise RunError(f"vLLM ended a response with `{own.finish_reason}`. The same command resumes the run.")
    log_probs = [known[token].logprob for token, known in zip(own.token_ids, own.logprobs, strict=True)]
    for place, known in enumerate(own.logprobs[: distribution.min_tokens]):
        log_probs[place] = hooks.given_no_stop(log_probs[place], known[hooks.carrier_token(distribution)].logprob)
    return Completion(tokens=list(own.token_ids), log_probs=log_probs, cached=output.num_cached_tokens or 0)
