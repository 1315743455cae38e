"""A judge in this process, which grades by the log-probs of its verdicts and so never gives an unparsable one."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from mmrl.errors import InputError
from mmrl.grouping import grouped
from mmrl.log import log
from mmrl.models.policy import Policy
from mmrl.rewards.functions import Failure
from mmrl.rewards.judging.prompts import Query
from mmrl.rewards.judging.verdicts import first_difference, with_shared_prefix
from mmrl.runs.named_models import NamedModel
from mmrl.types import Context, Step


class LocalJudge:
    """Scores each query's verdicts in one forward pass, in which a group's media and question are computed once."""

    def __init__(self, name: str, settings: Mapping[str, Any]) -> None:
        """`settings` are overrides, by dotted key. The weights load on first use."""
        if (model := NamedModel.find(name)).embodiment():
            raise InputError(f"{model.title} drives a robot. Name a model that writes text.")
        self._model, self.config = model, model.config({"model.device": "auto", **settings})

    @cached_property
    def policy(self) -> Policy:
        log.info(f"Loading the judge {self._model.title}.")
        try:
            return self._model.acting_policy(self.config)
        except InputError as error:
            raise InputError(f"rewards: the judge's `model` cannot be loaded. {error}") from None

    def fingerprint(self) -> str:
        return self._model.fingerprint()

    @torch.no_grad()
    def ask(self, queries: Sequence[Query]) -> list[Sequence[float] | Failure]:
        policy = self.policy
        contexts = {query: self._context(query) for query in queries}
        answers: dict[Query, Sequence[float] | Failure] = {q: c for q, c in contexts.items() if isinstance(c, Failure)}
        for batch in self._batches({q: c for q, c in contexts.items() if isinstance(c, Context)}):
            steps = [step for own in batch.values() for step in own]
            by_step = iter(policy.log_probs(steps).cpu().double().split([step.length for step in steps]))
            for query, own in batch.items():
                answers[query] = torch.stack([next(by_step).sum() for _ in own]).log_softmax(0).tolist()
        return [_finite(answers[query]) for query in queries]

    def _context(self, query: Query) -> Context | Failure:
        renderer = self.policy.renderer
        try:
            context = renderer.start(query.prompt)
        except InputError as error:
            return Failure(str(error))
        if len(context.tokens) >= renderer.max_tokens:
            return Failure(
                f"the prompt has {len(context.tokens):,} tokens, and the judge holds {renderer.max_tokens:,}"
            )
        return context

    def _batches(self, contexts: Mapping[Query, Context]) -> Iterator[dict[Query, list[Step]]]:
        """The steps of each query's verdicts, in passes of at most the judge's `train.micro_batch_tokens`."""
        policy = self.policy
        batch: dict[Query, list[Step]] = {}
        for queries in grouped(contexts, lambda query: query.task).values():
            for query, context in zip(queries, with_shared_prefix([contexts[own] for own in queries]), strict=True):
                verdicts = first_difference([policy.renderer.write(verdict, context) for verdict in query.verdicts])
                steps = [Step(context, verdict) for verdict in verdicts]
                if (
                    batch
                    and policy.cost([*steps, *(s for own in batch.values() for s in own)]) > policy.micro_batch.size
                ):
                    yield batch
                    batch = {}
                batch[query] = steps
        if batch:
            yield batch


def _finite(answer: Sequence[float] | Failure) -> Sequence[float] | Failure:
    if isinstance(answer, Failure) or torch.tensor(answer).isfinite().all():
        return answer
    return Failure("its log-probs are not finite. Give it the option settings: {model.dtype: float32}")
