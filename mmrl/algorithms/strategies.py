"""Where each step's groups come from."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

from mmrl.algorithms import adaptive, anchored, guidance, guided, offline, successes
from mmrl.algorithms.sampling import SamplingContext, Source
from mmrl.types import Group
from mmrl.user_code import import_part

SAMPLING: dict[str, Callable[[SamplingContext], Source]] = {
    "fresh": Source,
    "dynamic": adaptive.Dynamic,
    "ada": adaptive.Ada,
    "knapsack": adaptive.Knapsack,
    "dart": adaptive.Dart,
    "dump": adaptive.Dump,
    "spo": adaptive.SingleStream,
    "demonstrations": offline.Demonstrations,
    "preferences": offline.Preferences,
    "format_preferences": offline.FormatPreferences,
    "rise": offline.Rise,
}
SFT: dict[str, Callable[[Source], Source]] = {
    "constant": guided.Scheduled,
    "decay": guided.Scheduled,
    "ahpo": partial(guided.Gated, gate=guidance.ahpo),
    "sasr": guided.Sasr,
    "ghpo": guided.Ghpo,
}


class UsersSource(Source):
    """A function of the supplies and of a dict, which is checkpointed."""

    def __init__(self, supplies: SamplingContext) -> None:
        super().__init__(supplies)
        self._function = import_part(self.settings.sampling, "algorithm.sampling", self.settings.timeout)

    def remembered(self) -> dict[str, Any]:
        return deepcopy(self.memory)

    def next_groups(self) -> list[Group]:
        return list(self._function(self.supplies, self.memory))


def build_sources(supplies: SamplingContext) -> list[Source]:
    """Each wraps the one before it."""
    settings = supplies.config.algorithm
    wrappers: list[Callable[[Source], Source]] = []
    if ":" in settings.sft:
        wrappers.append(partial(guided.Gated, gate=import_part(settings.sft, "algorithm.sft", settings.timeout)))
    elif settings.sft != "none":
        wrappers.append(SFT[settings.sft])
    optional = {
        successes.Exploration: settings.exploration,
        anchored.KlInReward: settings.kl_estimator == "k1",
        anchored.Care: settings.care,
        successes.Arpo: settings.successes,
        successes.SelfImitation: settings.self_imitation,
        adaptive.Replay: settings.replay,
    }
    sources = [SAMPLING.get(settings.sampling, UsersSource)(supplies)]
    for wrap in [*wrappers, *(wrapper for wrapper, wanted in optional.items() if wanted)]:
        sources.append(wrap(sources[-1]))
    return sources
