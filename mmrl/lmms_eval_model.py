"""Lets lmms-eval ask a run or an export as it was trained: `--model mmrl --model_args model=MODEL`."""

import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any, NoReturn

from lmms_eval.api.model import lmms
from lmms_eval.models.registry_v2 import ModelManifest

from mmrl.errors import InputError, RunError
from mmrl.grouping import grouped

MANIFEST = ModelManifest("mmrl", chat_class_path=f"{__name__}.Model")  # lmms-eval finds it by its entry point
_ANSWER = re.compile(r"<answer>(.*?)</answer>", re.S)


class Model(lmms):  # type: ignore[misc]
    """Answers greedily, on one device. The benchmark's prompts, rows and scoring are the harness's own."""

    is_simple = False

    def __init__(self, model: str, prompts: bool = True, device: str | None = None, batch_size: Any = None) -> None:
        """Without `prompts`, the system prompt and the template of training are left out. mmrl sizes the batches."""
        from mmrl.agent import open_agent
        from mmrl.runs.named_models import NamedModel
        from mmrl.runs.prompting import UNTRAINED

        super().__init__()
        found = NamedModel.find(str(model))
        config = found.config({"model.device": device or "auto"})
        if not prompts and found.manifest:
            found = replace(found, manifest={**found.manifest, "prompting": asdict(UNTRAINED), "source_prompting": {}})
        self._agent, self._least_tokens = open_agent(found, config, ()), found.prompting.settings(config).max_new_tokens

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        """A response may be as long as the benchmark or the training allows. The harness is given only its answer."""
        from mmrl.syntax.thoughts import TAG, outside_thought

        answers = {}
        for limit, places in grouped(range(len(requests)), lambda n: requests[n].args[2].get("max_new_tokens")).items():
            rows = (self._row(requests[place]) for place in places)
            lines = self._agent.predict(rows, max_new_tokens=max(limit or 0, self._least_tokens))
            for place, line in zip(places, lines, strict=True):
                if line["error"]:
                    raise RunError(f"{requests[place].task_name}: {line['error']}")
                said = outside_thought(line["response"], TAG)
                answers[place] = (_ANSWER.findall(said) or [said])[-1].strip()
        return [answers[place] for place in range(len(requests))]

    def _row(self, request: Any) -> dict[str, Any]:
        _, to_messages, _, number, task, split = request.args

        def block(own: dict[str, Any]) -> dict[str, Any]:
            return own if own["type"] == "text" else {"type": own["type"], own["type"]: own["url"]}

        turns = to_messages(self.task_dict[task][split][number])
        return {"messages": [{"role": own["role"], "content": list(map(block, own["content"]))} for own in turns]}

    def loglikelihood(self, requests: Sequence[Any]) -> NoReturn:
        raise InputError("mmrl answers only benchmarks whose output_type is generate_until.")

    generate_until_multi_round = loglikelihood
