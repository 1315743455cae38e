"""Whether a run learned, in the words that the terminal and the report both use."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

Result = Mapping[str, Any]


@dataclass(frozen=True)
class Verdict:
    tone: Literal["good", "unclear", "bad"]
    headline: str
    reason: str

    def __str__(self) -> str:
        return f"{self.headline}. {self.reason}"


def verdict(summary: Result, finished: bool = True) -> Verdict:
    """`summary` is as in `summary.json`. Until a run has finished, it has no baseline."""
    gain, baseline = summary["gain"], summary["baseline"]
    if summary["steps"] and not summary["trained_tokens"]:
        return Verdict("bad", "It learned nothing", "In no group did the rollouts' rewards differ. Check the reward.")
    if not gain and not finished:
        return Verdict("unclear", "It is too early to tell", "The model has not been evaluated since training began.")
    if not gain:
        reason = "There was too little to evaluate. Set eval.limit and data.eval."
        return Verdict("unclear", "Whether it learned is unknown", reason)
    low, high = gain["interval"]
    change = f"Against the untrained model, the score changed by {describe_gain(gain)}"
    if high < 0:
        return Verdict("bad", "It got worse", f"{change}. Try a lower train.learning_rate.")
    if low <= 0:
        return Verdict("unclear", "No clear change", f"{change}. Train for longer, or evaluate on more tasks.")
    if not finished:
        return Verdict("unclear", "It is improving", f"{change}. The input-blind baseline is measured at the end.")
    if not baseline:
        return Verdict("good", "It learned", f"{change}. No input-blind baseline could be measured.")
    blind = f"the {baseline['score']:.3f} of ignoring the input"
    if summary["eval_after"]["interval"][0] <= baseline["score"]:
        return Verdict("unclear", "It may only have learned to guess", f"{change}, but is not clearly above {blind}.")
    return Verdict("good", "It learned", f"{change}, and is clearly above {blind}.")


def describe_gain(gain: Result) -> str:
    low, high = gain["interval"]
    return f"{gain['score']:+.3f} (paired 95% interval {low:+.3f} to {high:+.3f})"


def last_stage_part(summary: Result) -> str | None:
    if len(summary["stages"]) > 1 and (gain := summary["stages"][-1]["gain"]):
        return f"The last stage's own part is {describe_gain(gain)}."
    return None


def describe_baseline(baseline: Result) -> str:
    verb, what = ("playing", str) if baseline.get("is_script") else ("answering", repr)
    shown = what(baseline["response"])
    return f"always {verb} {shown if len(shown) <= 60 else f'{shown:.57}...'}"
