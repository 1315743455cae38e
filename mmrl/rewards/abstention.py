"""TruthRL's reward (Wei et al. 2025), under which a wrong answer costs more than saying so when one does not know."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmrl.errors import suggest
from mmrl.grouping import grouped
from mmrl.rewards.functions import Failure, RewardFunction
from mmrl.rewards.parsing.commitment import answer_span
from mmrl.rewards.parsing.phrases import normalise
from mmrl.rewards.verifiers import VERIFIERS
from mmrl.rewards.verifiers.labels import check_amounts
from mmrl.types import Episode, Task

ABSTENTION, PHRASE = "abstention", "I don't know"


def abstention(
    responses: Sequence[str],
    answers: Sequence[Any],
    episodes: Sequence[Episode],
    *,
    penalty: float = 1.0,
    phrase: str = PHRASE,
    verifiers: Mapping[str, Mapping[str, Any]] | None = None,
) -> list[dict[str, float] | Failure]:
    """1 for an answer that the row's verifier counts as solved, 0 for the `phrase`, and else `-penalty`.

    `verifiers` holds their options, by name. The shares of abstentions and of wrong answers are logged as parts.
    """
    check_amounts(penalty=penalty)
    if not (isinstance(phrase, str) and is_phrase(phrase, phrase)):
        raise ValueError(f"The option phrase is {phrase!r}. Give a few words, such as {PHRASE!r}.")
    for name in (verifiers or {}).keys() - VERIFIERS.keys():
        raise ValueError(f"The option verifiers names no verifier {name}. {suggest(name, VERIFIERS)}")

    def scored(right: bool, abstained: bool = False) -> dict[str, float]:
        wrong = not (right or abstained)
        return {"score": -penalty if wrong else right, "abstained": abstained, "wrong": wrong}

    results: dict[int, dict[str, float] | Failure] = {
        place: scored(is_phrase(str(answers[place]), phrase), abstained=True)  # a row's label may be the phrase
        for place, response in enumerate(responses)
        if is_phrase(response, phrase)
    }
    answered = (place for place in range(len(episodes)) if place not in results)
    for kind, places in grouped(answered, lambda place: episodes[place].task.verifier or "").items():
        if kind not in VERIFIERS:
            raise ValueError(f"No verifier is known for the label {answers[places[0]]!r:.60}. Set data.verifier.")
        verify = RewardFunction(VERIFIERS[kind].score, (verifiers or {}).get(kind, {}), built_in=True)
        for place, own in zip(places, verify.score([episodes[place] for place in places], None), strict=True):
            results[place] = own if isinstance(own, Failure) else scored((own.value or 0) >= VERIFIERS[kind].success)
    return [results[place] for place in range(len(episodes))]


def is_phrase(response: str, phrase: str) -> bool:
    """Whether the response's whole answer is the phrase. Beside a guess it is a hedge, and no abstention."""
    return bool(span := answer_span(response)) and normalise(span or "") == normalise(phrase)


def abstaining_phrase(task: Task) -> str | None:
    """The phrase by which a policy abstains on this task, if `abstention` is among its rewards."""
    entries = (entry for entry in task.settings.rewards if entry.name == ABSTENTION)
    return next((str(entry.options.get("phrase", PHRASE)) for entry in entries), None)
