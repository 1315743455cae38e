"""Chooses the instruction and the token limit, which must be known before the rows become a run's tasks."""

from mmrl.config.schema import Config
from mmrl.data import answers
from mmrl.data.loading import NO_ROWS, Given, load_split
from mmrl.training.auto.choices import Choice

_TEMPLATE, _LIMIT = "data.prompt_template", "rollout.max_new_tokens"


def choose_prompting(config: Config, given: Given = NO_ROWS) -> list[Choice]:
    """From the rows of `data.train`. Those of `data.eval` serve only an evaluation that has no others."""
    if {_TEMPLATE, _LIMIT}.isdisjoint(config.run.auto):
        return []
    tasks = load_split(config, "eval" if config.data.eval and not config.data.train else "train", given).tasks
    if sentence := answers.instruction([task for task in tasks if not task.settings.prompt_template]):
        template = Choice(_TEMPLATE, f"{{prompt}}\n{sentence}", "the prompts do not say what form the labels have")
    else:
        template = Choice(_TEMPLATE, None, "the prompts stay as they are")
    limit = answers.token_limit([task for task in tasks if "max_new_tokens" not in task.settings.own_keys])
    reasons = any(map(answers.asks_for_reasoning, tasks))
    reason = "it leaves room to reason" if reasons else "every label and demonstration fits"
    choices = template, Choice(_LIMIT, max(limit, config.rollout.min_new_tokens), reason)
    return [choice for choice in choices if choice.key in config.run.auto]
