"""The `algorithm` section: which parts make up the method, and their options as plain data.

A method is a preset: a few choices of parts, any of which a recipe can replace. The parts, with their options and
needs, are in `mmrl.algorithms`, whose modules import torch only once they compute.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pkgutil import resolve_name
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, ValidationInfo, ValidatorFunctionWrapHandler, model_validator
from pydantic_core import to_jsonable_python

from mmrl.config.needs import NEEDS
from mmrl.config.section import Number, Rate, Section
from mmrl.errors import InputError, suggest
from mmrl.options import Option, build, options_of, validated
from mmrl.registry import Registry

_OFFLINE = {"loss": "none", "advantage": "none"}
_TAUGHT = {"advantage": "none", "aggregation": "token_mean"}
PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dr_grpo": {"advantage": "centred", "aggregation": "constant"},
    "dapo": {"clip_high": 0.28, "dual_clip": 10, "aggregation": "token_mean", "sampling": "dynamic"},
    "rloo": {"advantage": "rloo"},
    "reinforce_pp": {"advantage": "reinforce_pp", "aggregation": "token_mean"},
    "lite_ppo": {"advantage": "lite_ppo", "aggregation": "token_mean"},
    "ngrpo": {"advantage": "ngrpo", "clip": 0.16, "clip_high": 0.24},
    "bnpo": {"advantage": "bnpo"},
    "spo": {"advantage": "spo", "sampling": "spo"},
    "ppo": {"advantage": "gae"},
    "gspo": {"loss": "gspo", "clip": 3e-4, "clip_high": 4e-4},
    "cispo": {"loss": "cispo", "aggregation": "token_mean"},
    "bapo": {"loss": "bapo", "dual_clip": 3, "aggregation": "token_mean"},
    "reinforce_ada": {"advantage": "baseline", "sampling": "ada"},
    "gigpo": {"advantage": "gigpo", "gamma": 0.95},
    "ui_s1": {"advantage": "ui_s1", "gamma": 0.5},
    "iter_research": {"advantage": "discounted", "gamma": 0.995},
    "agentic_rpo": {"sampling": "branching"},
    "arpo": {"successes": 8, "clip_high": 0.3},
    "spear": {"advantage": "centred", "loss": "clip_cov", "clip_high": 0.28, "self_imitation": 256, "exploration": 0.1},
    "rlinf_vla": {"clip_high": 0.28, "dual_clip": 3, "aggregation": "episode_mean", "success_range": [0.1, 0.9]},
    "vla_rl": {"advantage": "gae", "ratio": "action", "critic_warmup": 5, "sampling": "difficulty"},
    "guided": {"advantage": "centred", "sft": "failures"},
    "maxrl": {"advantage": "maxrl"},
    "rl_co": {"sft": "constant", "sft_weight": 0.1},
    "off_policy": {"advantage": "q", "loss": "q_actor"},
    "distill": {**_TAUGHT, "distill": 1.0},
    "gkd": {**_TAUGHT, "distill": 1.0, "distill_beta": 0.5, "sft": "constant", "sft_weight": 0.0},
    "sdft": {**_TAUGHT, "self_distill": 1.0, "distill_loss": "top_k", "distill_beta": 0.5},
    "sdpo": {**_TAUGHT, "self_distill": 1.0, "distill_loss": "sampled", "privileged": "rollout", "teacher_rate": 0.05},
    "guide": {"sft": "guide"},
    "luffy": {"sft": "luffy", "advantage": "centred", "aggregation": "constant", "entropy": 0.001},
    "ampo": {"sft": "ampo", "advantage": "centred", "aggregation": "token_mean"},
    "dr_po": {"sampling": "prefix"},
    "seele": {"sampling": "seele"},
    "chord": {"sft": "chord"},
    "chord_phi": {"sft": "chord_phi"},
    "amft": {"sft": "amft"},
    "segment_po": {"advantage": "segments", "aggregation": "token_mean"},
    "prime": {"advantage": "prime", "aggregation": "token_mean"},
    "oprl": {"advantage": "oprl"},
    "spa_rl": {"advantage": "spa"},
    "pass_k": {"advantage": "pass_k"},
    "dars": {"sampling": "dars", "advantage": "centred", "aggregation": "constant"},
    "d3s": {"down_sample": True},
    "exgrpo": {"sampling": "exgrpo", "advantage": "centred", "aggregation": "constant"},
    "noisy_rollout": {"sampling": "noisy"},
    "papo": {"papo": 0.01},
    "autothink": {"autothink": 1},
    "adapt_think": {"sampling": "adapt_think", "advantage": "baseline", "loss": "gspo"},
    "laser_d": {"laser_d": 0.5},
    "drpo": {"advantage": "drpo", "loss": "drpo"},
    "sft": {**_OFFLINE, "sampling": "demonstrations"},
    "dpo": {**_OFFLINE, "sampling": "preferences", "dpo": 1.0, "sft_weight": 0.0},
    "mpo": {**_OFFLINE, "sampling": "preferences", "dpo": 0.8, "bco": 0.2},
    "specs": {**_OFFLINE, "sampling": "format_preferences", "dpo": 1.0, "sft_weight": 0.0},
    "rise": {**_OFFLINE, "sampling": "rise"},
    "dagger": {**_OFFLINE, "sampling": "dagger"},
    "filtered_bc": {**_OFFLINE, "sampling": "filtered"},
    "digirl": {**_OFFLINE, "sampling": "digirl"},
    "recap": {**_OFFLINE, "sampling": "recap", "critic_warmup": 5},
    "reward_model": {**_OFFLINE, "sampling": "verdicts"},
}


def _registry(key: str, **places: str | None) -> Registry[Any]:
    names = {name: f"mmrl.algorithms.{place}" if place else "builtins:None" for name, place in places.items()}
    return Registry(key, names)


KINDS = {
    "sampling": _registry(
        "algorithm.sampling",
        fresh="resampling:fresh",
        dynamic="resampling:Dynamic",
        ada="resampling:Ada",
        knapsack="knapsack:Knapsack",
        dump="curricula:Dump",
        dart="curricula:dart",
        difficulty="curricula:Difficulty",
        dars="resampling:Dars",
        variants="resampling:Variants",
        branching="branching:Branching",
        exgrpo="replay:ExGrpo",
        prefix="prefixes:Prefix",
        seele="prefixes:Seele",
        noisy="perception:Noisy",
        adapt_think="thinking:AdaptThink",
        spo="spo:SingleStream",
        demonstrations="sft:Demonstrations",
        dagger="cloning:Dagger",
        filtered="cloning:Filtered",
        digirl="cloning:DigiRl",
        recap="cloning:Recap",
        rise="preferences:Rise",
        preferences="preferences:Preferences",
        format_preferences="preferences:FormatPreferences",
        verdicts="reward_model:Verdicts",
    ),
    "sft": _registry(
        "algorithm.sft",
        none=None,
        constant="sft:Constant",
        decay="sft:Decay",
        ahpo="sft:ahpo",
        failures="sft:Failures",
        sasr="sft:Sasr",
        ghpo="sft:Ghpo",
        guide="hints:Guide",
        egsr="hints:Egsr",
        luffy="experts:Luffy",
        ampo="experts:Ampo",
        chord="sft_weights:Chord",
        chord_phi="sft_weights:ChordPhi",
        amft="sft_weights:Amft",
    ),
    "advantage": _registry(
        "algorithm.advantage",
        none=None,
        **{name: f"advantages:{name}" for name in ("grpo", "centred", "rloo", "reinforce_pp", "lite_ppo", "ngrpo")},
        maxrl="advantages:maxrl",
        pass_k="advantages:PassK",
        bnpo="advantages:bnpo",
        baseline="advantages:baseline",
        spo="spo:advantage",
        gae="ppo:Gae",
        q="off_policy:QLearning",
        gigpo="step_advantages:Gigpo",
        ui_s1="step_advantages:UiS1",
        discounted="step_advantages:Discounted",
        segments="branches:Segments",
        prime="step_rewards:Prime",
        oprl="step_rewards:Oprl",
        spa="step_rewards:Spa",
        drpo="lengths:drpo",
    ),
    "loss": _registry(
        "algorithm.loss",
        none=None,
        clipped="losses:Clipped",
        gspo="losses:Gspo",
        cispo="losses:Cispo",
        bapo="losses:Bapo",
        q_actor="off_policy:QActor",
        clip_cov="spear:ClipCov",
        drpo="lengths:Drpo",
    ),
    "aggregation": _registry(
        "algorithm.aggregation",
        **{name: f"aggregations:{name}" for name in ("response_mean", "token_mean", "response_sum", "constant")},
        episode_mean="aggregations:EpisodeMean",
    ),
    "generator": _registry("algorithm.generator", none=None),
}
# Each is switched on by setting the option of its name. They act in this order, after the parts above.
ADD_ONS = _registry(
    "algorithm",
    ratio="losses:CoarserRatio",
    success_range="aggregations:SuccessFilter",
    horizons="curricula:Horizons",
    exploration="spear:Exploration",
    autothink="thinking:AutoThink",
    laser_d="lengths:LaserD",
    down_sample="down_sampling:DownSampling",
    entropy_tokens="entropy:HighEntropy",
    entropy_steps="entropy:HighEntropy",
    kl="kl:Kl",
    entropy="entropy:EntropyBonus",
    care="care:Care",
    successes="replay:Arpo",
    self_imitation="spear:SelfImitation",
    replay="replay:Replay",
    distill="distillation:Distill",
    self_distill="distillation:SelfDistill",
    papo="perception:Papo",
)
_IMITATION = "mmrl.algorithms.sft:Imitation"  # the SFT loss, which comes with any part that may give demonstrations
_UNSELECTIVE = ("fresh", "noisy", "prefix")  # the samplings that take no notice of rewards
_BY_OUTCOME = {"failed_groups", "idle_samples", "success"}
SUPPLIED = ("context", "config", "memory", "log", "rewards", "episodes", "groups")  # to parameters of these names

OwnParts = Mapping[str, Callable[..., Any]]
"""The user's functions and classes, once imported, by the names that the recipe gives them."""


@dataclass(frozen=True, eq=False)
class Part:
    """A chosen part of an algorithm, built from its options. The user's own has no `body` until it is imported."""

    key: str  # its kind, or the option that switches it on
    name: str
    body: Any
    declared: Mapping[str, Option]
    options: Mapping[str, Any]  # as a recipe holds them
    needs: frozenset[str] = frozenset()
    provides: frozenset[str] = frozenset()
    prevents: frozenset[str] = frozenset()  # for the other parts

    @property
    def is_own(self) -> bool:
        return ":" in self.name

    @property
    def clipping(self) -> tuple[str, ...]:
        """Its options that bound a ratio."""
        return () if self.is_own else getattr(self.body, "clipping", ())

    def __str__(self) -> str:
        return f"the {self.key} {self.name}" if self.key in KINDS else self.name


def _part(key: str, name: str, code: Callable[..., Any], written: Mapping[str, Any]) -> Part:
    declared = options_of(code, 2 if key == "sampling" else 1, SUPPLIED)
    values = validated(declared, written, "algorithm")
    body = build(code, values)
    marked = body if isinstance(code, type) else code
    marks = (getattr(marked, word, ()) for word in ("needs", "provides", "prevents"))
    needs, provides, prevents = ({own} if isinstance(own, str) else set(own) for own in marks)
    attributes = inspect.get_annotations(code) if isinstance(code, type) else {}
    for option in (written.keys() & attributes.keys()) - declared.keys():
        raise InputError(f"algorithm.{option} is an option of {name} only if that is a dataclass. Add @dataclass.")
    for word in (needs | provides | prevents) - NEEDS.keys():
        raise InputError(f"algorithm.{key}: {name} declares {word}, which no part can. {suggest(word, NEEDS)}")
    if key in KINDS and not (callable(body) or (key == "sft" and hasattr(body, "wrap_sampling"))):
        raise InputError(f"algorithm.{key}: the class {name} has no method __call__. Add one.")
    if key == "sft" and callable(body):  # it weighs the demonstration of each group that was rolled out
        needs |= {"demonstrations", "matched_demonstrations", "text"}
    if prevents & {"fixed_rewards", "failed_groups"} or "old_samples" in provides:
        needs.add("advantages")
    is_selective = name not in _UNSELECTIVE if key == "sampling" else key != "advantage" and needs & _BY_OUTCOME
    if is_selective or "fixed_rewards" in prevents:  # it would take a row with no label for one that failed
        needs.add("rewards")
    if key == "sampling" and ":" in name:  # it may do anything with `context.play`, but start rollouts early
        needs, provides = needs | {"synchronous"}, provides | {"baseline"}
    elif key != "imitation" and "rollouts" not in prevents:
        needs.add("rollouts")
    return Part(key, name, body, declared, to_jsonable_python(values), *map(frozenset, (needs, provides, prevents)))


def _add_on(key: str, written: Mapping[str, Any]) -> Part:
    return _part(key, f"algorithm.{key}", ADD_ONS.load(key), written)


def _imitation(written: Mapping[str, Any]) -> Part:
    return _part("imitation", "the loss on demonstrations (algorithm.sft)", resolve_name(_IMITATION), written)


@cache
def built_in_parts() -> list[Part]:
    """Every built-in part and add-on, with its default options."""
    parts = [_part(kind, name, code, {}) for kind in KINDS for name in KINDS[kind] if (code := KINDS[kind].load(name))]
    return [*parts, _imitation({}), *(_add_on(key, {}) for key in ADD_ONS)]


@cache
def option_defaults() -> dict[str, Any]:
    """The default of every built-in option."""
    return {name: value for part in built_in_parts() for name, value in part.options.items()}


class AlgorithmConfig(Section):
    """The choice of parts. Its other keys are their options, each of which goes to the chosen parts that declare it.

    Validating it imports none of the user's code, so that any run can be opened. `stages.with_own_parts` does that.
    """

    model_config = ConfigDict(extra="allow")

    name: str = "grpo"
    """The preset, which gives the other keys their defaults."""
    advantage: str = "grpo"
    """How rewards become advantages. This and the next five may be `file.py:name`."""
    loss: str = "clipped"
    """The policy loss of each token."""
    aggregation: str = "response_mean"
    """How tokens' losses are averaged."""
    sampling: str = "fresh"
    """Where each step's groups come from."""
    sft: str = "none"
    """When RL leans on demonstrations."""
    generator: str = "none"
    """Your own function that makes new tasks from each group that was rolled out."""
    timeout: Rate = 60.0
    """Seconds that a call of your own part may take, apart from the rollouts that it asks for."""
    own_needs: list[str] = []
    """What your own parts declare that they need. mmrl writes it, so that a run opens without their code."""
    correction: Literal["auto", "none", "truncated", "decoupled"] = "auto"
    """For the gap between sampler and trainer. `auto` is `decoupled` with staleness, and else `truncated` with vLLM."""
    correction_cap: Annotated[float, Field(ge=1), Number] | None = None
    """The largest weight that it gives a token. By default 2 for `truncated`, and 5 for `decoupled`."""

    @model_validator(mode="wrap")
    @classmethod
    def _with_options(cls, written: Any, check: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        """Starts from the preset, fills in the chosen parts' defaults, and refuses an option that none declares."""
        if not isinstance(written, dict):
            return check(written)
        if (name := str(written.get("name", "grpo"))) not in PRESETS:
            raise InputError(f"algorithm: there is no preset {name}. {suggest(name, PRESETS)}")
        section = check(PRESETS[name] | written)
        parts = list(section.load(info.context or {}).values())
        if all(part.body is not None for part in parts):
            section._refuse_misread_options(parts)
        values = {key: getattr(section, key) for key in cls.model_fields}
        values["own_needs"] = sorted({need for part in parts if part.is_own for need in part.needs})
        values |= {
            key: part.options[key] for part in parts for key in part.options if key in {*part.declared, *written}
        }
        # What switches a preset's add-on off must stay, or the preset would switch it on again.
        changed = {key: written[key] for key, value in PRESETS[name].items() if written.get(key, value) != value}
        return check(values | {key: value for key, value in changed.items() if key not in values})

    def _refuse_misread_options(self, parts: list[Part]) -> None:
        """A key that only restates a default is let pass, so that a recipe can change a part and keep the rest."""
        for part, name in ((own, name) for own in parts if own.is_own for name in own.declared):
            defaults = [other.declared[name].written_default for other in parts if name in other.declared]
            if name in (*type(self).model_fields, *ADD_ONS) or defaults.count(defaults[0]) < len(defaults):
                raise InputError(f"{part} has the option {name}, and algorithm.{name} means something else. Rename it.")
        read = [*ADD_ONS, *(name for part in parts for name in part.options)]
        for key, value in (self.model_extra or {}).items():
            if key not in read and key not in option_defaults():
                raise InputError(f"Unknown key algorithm.{key}. {suggest(key, {*read, *type(self).model_fields})}")
            if key not in read and value not in (option_defaults()[key], (option_defaults() | PRESETS[self.name])[key]):
                readers = " or ".join(str(part) for part in built_in_parts() if key in part.options)
                raise InputError(f"algorithm.{key} does nothing with the chosen parts. It is for {readers}.")

    def load(self, own: OwnParts) -> dict[str, Part]:
        """The chosen parts by their keys, in the order in which they act."""
        written, parts, unknown = self.model_extra or {}, {}, {}
        if self.sft != "none" or not self.is_rl or ":" in self.sampling:
            parts["imitation"] = _imitation(written)
        for kind, registry in KINDS.items():
            name = getattr(self, kind)
            is_unused = kind == "aggregation" and not self.is_rl and name == type(self).model_fields[kind].default
            if ":" in name and name not in own:
                unknown[kind] = name
            elif not is_unused and (code := own.get(name) or registry.load(name)):
                parts[kind] = _part(kind, name, code, written)
        for part in (_add_on(key, written) for key in ADD_ONS if key in written):
            if part.options[part.key] != part.declared[part.key].written_default:
                parts[part.key] = part
        # Until the user's part is imported, it may read any other option, and provide what others need.
        rest = {key: value for key, value in written.items() if not any(key in p.options for p in parts.values())}
        marks = frozenset(self.own_needs), frozenset({"baseline", "equal_responses"})
        return parts | {kind: Part(kind, name, None, {}, rest, *marks) for kind, name in unknown.items()}

    @cached_property
    def parts(self) -> dict[str, Part]:
        """The chosen parts, with none of the user's code imported."""
        return self.load({})

    @property
    def is_rl(self) -> bool:
        return self.loss != "none"

    @property
    def samples(self) -> bool:
        """Whether it samples from the policy at all."""
        return "sampling" not in self.parts["sampling"].prevents

    def needs(self, need: str) -> bool:
        assert need in NEEDS
        return any(need in part.needs for part in self.parts.values())

    def provides(self, need: str) -> bool:
        assert need in NEEDS
        return any(need in part.provides for part in self.parts.values())

    def option(self, name: str) -> Any:
        """A built-in option's value, which is its default where no chosen part declares it."""
        return (self.model_extra or {}).get(name, option_defaults()[name])

    def inherited(self, changes: Mapping[str, Any], own: OwnParts) -> dict[str, Any]:
        """The keys that a stage keeps when it makes these changes, all by dotted key.

        With another preset it keeps none. Of a part that it replaces, it keeps what was set for a built-in one.
        """
        if "algorithm.name" in changes:
            return {}
        parts, dropped = list(self.load(own).values()), set()
        replaced = [p for p in parts if p.key in KINDS and changes.get(f"algorithm.{p.key}", p.name) != p.name]
        for part in replaced:
            unset = {key for key, option in part.declared.items() if part.options[key] == option.written_default}
            dropped |= {*part.options, "own_needs"} if part.is_own else unset - PRESETS[self.name].keys()
        dropped -= {key for part in parts if part not in replaced for key in part.options}
        return {f"algorithm.{key}": value for key, value in self.model_dump().items() if key not in dropped}

    @property
    def off_policy_settings(self) -> list[str]:
        """The chosen parts and options that act only once the policy has moved from the one that sampled."""
        settings = [str(part) for part in self.parts.values() if "several_updates" in part.needs]
        clipping = (key for part in self.parts.values() for key in part.clipping)
        return settings + [f"algorithm.{key}" for key in clipping if self.option(key) != option_defaults()[key]]

    @property
    def needs_several_updates(self) -> bool:
        """Whether the method is defined by how it clips. A key that a recipe adds to another method is not."""
        preset_clips = any(key in PRESETS[self.name] for part in built_in_parts() for key in part.clipping)
        is_declared = self.needs("several_updates") or self.needs("several_updates_by_default")
        return is_declared or (preset_clips and bool(self.off_policy_settings))


def without_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """Settings by dotted key, less those of this section that only restate their preset or a built-in default."""
    fields = {key: field.default for key, field in AlgorithmConfig.model_fields.items() if key != "name"}
    defaults = fields | option_defaults() | PRESETS.get(str(values.get("algorithm.name")), {})
    restated = [(f"algorithm.{key}", value) for key, value in defaults.items()]
    return {key: value for key, value in values.items() if (key, value) not in restated}
