"""An example reward under which a wrong answer costs more than none. Ask for "unsure" in the prompt."""

import mmrl


@mmrl.reward
def abstention(response: str, answer: str, penalty: float = 3.0) -> float:
    """1 for the label, 0 for "unsure" and `-penalty` for anything else. At 3, answering pays from a chance of 75%."""
    said = response.strip().removesuffix(".").lower()
    return 0.0 if said == "unsure" else 1.0 if said == str(answer).lower() else -penalty
