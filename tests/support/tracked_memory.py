"""Runs mmrl's own training code on a CPU, and counts the bytes of its tensors beside the plan's."""

import gc
import random
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.profiler import ProfilerActivity, profile

import mmrl
from mmrl.algorithms.algorithm import Algorithm
from mmrl.config.recipes import config_from
from mmrl.models.path_choice import choose_path
from mmrl.models.request import Request
from mmrl.models.sizes import GIB
from mmrl.planning.fitting import Card, Fit
from mmrl.planning.planner import Planner
from mmrl.planning.workload import Lengths
from mmrl.robots.embodiment import Embodiment, Scale
from mmrl.rollout.samplers import open_sampler
from mmrl.runs.policies import build_policy
from mmrl.training import trainer
from mmrl.training.backends import open_backend, will_shard
from mmrl.training.learner import Learner
from mmrl.training.preflight.dry_run import DryRun
from mmrl.types import Episode, Group, Image, Observation, Step, Task, Text, Video
from tests.support import other_models, tiny_models, tiny_pi
from tests.support.rows import picture

HEAD = 64
UNIT = Scale(centre=[0, 0], radius=[1, 1])
ARM = Embodiment(cameras=["front"], state_size=2, state=UNIT, actions=UNIT, low=[-1, -1], high=[1, 1])
SETTINGS = {"model.device": "cpu", "model.dtype": "bfloat16", "train.learning_rate": 1e-7, "data.max_pixels": 512**2}
SETTINGS |= {"rollout.prompts_per_step": 4, "rollout.group_size": 4, "rollout.max_new_tokens": 48}
SETTINGS |= {"train.micro_batch_tokens": 1024, "data.cache_mb": 0}  # on a GPU that cache is the host's


@dataclass(frozen=True)
class Setup:
    family: str
    settings: dict = field(default_factory=dict)
    text: dict = field(default_factory=dict)  # changes to the language model's sizes
    width: int = 384
    layers: int = 6
    vocabulary: int = 16_384
    words: int = 40  # tokens of the question
    side: int = 512  # of its picture, or 0
    frames: int = 0  # show a video in its place
    turns: int = 1
    card_mb: int | None = None  # a whole run believes that it has such a GPU, and chooses its batches for it

    @property
    def needs_bitsandbytes(self):
        return "model.quantization" in self.settings or self.settings.get("train.optimizer") == "adamw_8bit"

    @property
    def has_rows(self):
        """Whether its tasks can be given to `mmrl.train` as rows of a question and a picture."""
        return self.turns == 1 and not self.frames and "robot.head" not in self.settings

    def overrides(self, model):
        settings = SETTINGS | self.settings | {"model.name": str(model)}
        return settings | {"rollout.min_new_tokens": settings["rollout.max_new_tokens"]}

    def build(self, folder):
        """A random model with the proportions of a real one."""
        width, heads = self.width, self.width // HEAD
        text = {"hidden_size": width, "intermediate_size": 7 * width // 2, "num_hidden_layers": self.layers}
        text |= {"num_attention_heads": heads, "num_key_value_heads": max(1, heads // 3)}
        if self.family.startswith("pi"):
            return _build_pi(self.family, folder, text | {"head_dim": HEAD, "num_key_value_heads": 1})
        if self.family in other_models.TEXT_MODELS:
            text |= {"head_dim": HEAD, "vocab_size": self.vocabulary}
            return other_models.build(self.family, folder, text | self.text)
        spec = (tiny_models.SPECS | other_models.OTHERS)[self.family]
        text |= {"head_dim": HEAD} if "head_dim" in spec.text else {}
        if "mrope_section" in (rope := spec.text.get("rope_parameters", {})):
            sections = [size * HEAD // spec.text.get("head_dim", 16) for size in rope["mrope_section"]]
            text["rope_parameters"] = rope | {"mrope_section": sections}
        if kinds := spec.text.get("layer_types"):
            text["layer_types"] = [kinds[number % 3 == 2] for number in range(self.layers)]
        tower = {"hidden_size": width // 2, "intermediate_size": 2 * width, "out_hidden_size": width}
        tower |= dict.fromkeys(("depth", "num_hidden_layers"), 4)
        if "embed_dim" in spec.vision:  # Qwen2-VL's name for the tower's width
            tower |= {"embed_dim": width // 2, "hidden_size": width}
        tower["head_dim"] = width // 2 // spec.vision.get("num_attention_heads", 1)
        vision = {name: size for name, size in tower.items() if name in spec.vision}
        sizes = {"vocab_size": self.vocabulary, "text": text | self.text, "vision": vision}
        return tiny_models.build(self.family, folder, spec=spec, **sizes)

    def observation(self, number):
        """No two have the same text or pictures, and their lengths differ a little."""
        pictures = [
            Image(picture("red", (self.side,) * 2, 100 * number + own)) for own in range(self.frames or 1) if self.side
        ]
        shown = [Video(tuple(pictures), frames=self.frames)] if self.frames else pictures
        return Observation((*shown, Text(f"{number}" + "?" * (self.words - number % 4))))


def _build_pi(kind, folder, text):
    expert = text | {"hidden_size": text["hidden_size"] // 2, "intermediate_size": 2 * text["hidden_size"]}
    backbone = tiny_pi.BACKBONE | {"projection_dim": text["hidden_size"]}
    backbone["text_config"] = backbone["text_config"] | text
    return tiny_pi.build_pi(kind, folder, chunk_size=20, sizes={"vlm_config": backbone, "dit_config": expert})


def live_bytes():
    """Of every tensor that Python can reach. Those that share their storage count once."""
    gc.collect()
    plain = (own for own in gc.get_objects() if issubclass(type(own), torch.Tensor))
    local = (getattr(own, "_local_tensor", own) for own in plain)
    local = (own for own in local if not torch._is_functional_tensor(own))  # which torch.compile leaves behind
    storages = (
        own.untyped_storage() for own in local if own.is_cpu and type(own) in (torch.Tensor, torch.nn.Parameter)
    )
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@contextmanager
def tracking(peaks, phase, before):
    """Notes what is held as the block begins, plus the most that torch's allocator has given out within it."""
    held = live_bytes() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        profiler.toggle_collection_dynamic(False, [ProfilerActivity.CPU])  # of operators, and not of memory
        yield
    events = [own for own in profiler.profiler.kineto_results.events() if own.name() == "[memory]"]
    changes = (own.nbytes() for own in sorted(events, key=lambda own: own.start_ns()))
    peaks[phase] = held + max(accumulate(changes))


def compare_run(setup, model, folder):
    """The peak that `mmrl.train` itself plans, and the tracked one of all that it does after loading, in bytes.

    That is the dry run, two steps, two evaluations and a checkpoint. Loading on a CPU would count the host's share.
    """
    overrides = setup.overrides(model)
    parts = (setup.observation(number).parts for number in range(2 * overrides["rollout.prompts_per_step"] + 8))
    rows = [{"prompt": text.text, "images": [own.source for own in shown], "answer": "?"} for *shown, text in parts]
    overrides |= {"data.train": rows[8:], "data.eval": rows[:8], "train.steps": 2, "run.dir": f"{folder}/run"}
    before, peaks, size = live_bytes(), {}, (setup.card_mb or 2**20) << 20

    def tracked(owner, name):
        real = getattr(owner, name)

        def call(*arguments):
            with tracking(peaks, name, before):
                return real(*arguments)

        return patch.object(owner, name, call)

    with (
        patch.object(Card, "find", return_value=Card(size, size)),
        patch.object(Fit, "announce", autospec=True, side_effect=Fit.announce) as announce,
        tracked(DryRun, "run"),
        tracked(trainer, "run_loop"),
    ):
        mmrl.train("image_qa", overrides, rewards=[noise])
    return announce.call_args.args[0].report["peak_gb"] * GIB, max(peaks.values())


def noise(response):
    """Differs within every group, so that each is trained on."""
    return random.random()


def compare(setup, model, ranks):
    """The plan, and the tracked peaks of one step's sampling and update, on this rank."""
    config = config_from(setup.overrides(model))
    before, peaks = live_bytes(), {}
    policy = build_policy(config, ARM if config.robot.head else None, will_shard=will_shard(config, ranks))
    prompts = [_first_context(policy, setup, number) for number in range(config.rollout.prompts_per_step)]
    choose_path(policy, config.train.shared_context, prompts[0] if config.train.shared_context is False else None)
    with closing(open_sampler(policy, config, ranks, will_shard(config, ranks))) as sampler:
        learner = Learner(policy, config, steps=1, backend=open_backend(policy, config, ranks))
        with tracking(peaks, "sampling", before):
            sampler.refresh()
            groups = _roll_out(setup, policy, sampler, ranks, prompts, config.rollout.group_size)
            sampler.sleep()
        with tracking(peaks, "update", before):
            algorithm = Algorithm(config, SimpleNamespace(values=lambda samples: [0.0] * len(samples)))
            learner.update(algorithm.prepare(groups))
    contexts = [step.context for group in groups for episode in group.episodes for step in episode.steps]
    return Planner(config, ranks.count, Lengths.of(contexts, setup.turns)).plan(1 << 40), peaks


def _first_context(policy, setup, number):
    observation = setup.observation(number)
    return (
        policy.renderer.start(observation)
        if hasattr(policy, "value_head")
        else policy.renderer.observe(observation, [0, 0])
    )


def _roll_out(setup, policy, sampler, ranks, prompts, members):
    """Each rank samples its share of the groups, and all are given every group."""
    contexts = [context for context in ranks.own(prompts) for _ in range(members)]
    rollouts = [[] for _ in contexts]
    for turn in range(setup.turns):
        actions = sampler.sample([Request(context, seed) for seed, context in enumerate(contexts)])
        for steps, context, action in zip(rollouts, contexts, actions, strict=True):
            steps.append(Step(context, action))
        if turn + 1 < setup.turns:
            replies = (setup.observation(10 * turn + 10 + row) for row in range(len(contexts)))
            contexts = list(map(policy.renderer.extend, contexts, actions, replies))
    rollouts = [steps for share in ranks.each(lambda: rollouts, prompts) for steps in share]
    groups = []
    for first in range(0, len(rollouts), members):
        task = Task(str(first), setup.observation(0))
        episodes = [Episode(task, steps, reward=float(n == 0)) for n, steps in enumerate(rollouts[first:][:members])]
        groups.append(Group(task, episodes))
    return groups
