"""A cheap form of benchmarks/memory.py: the plan against the tensors of real steps and of a whole run."""

from importlib.util import find_spec

import pytest

from benchmarks.memory import CHECKPOINTED, DELTA, EXPERTS, FITTED, FULL, HELD_OUT, ROBOT, TOLERANCE, measure, rollouts
from mmrl.ranks import Ranks
from tests.support.tracked_memory import Setup, compare

SMALL = {"width": 192, "layers": 3, "vocabulary": 2048, "side": 256}
# The plan is for a full pass, so whole groups fill each budget: three that share their prompts, or one that does not.
FEW = rollouts(4, 4, 4) | {"train.micro_batch_tokens": 440, "model.dtype": "float32"}
PLAIN = {"train.shared_context": False, "train.micro_batch_tokens": 272}
HALF = rollouts(2, 4, 4) | {"model.dtype": "bfloat16"}
# Each with the part of the update that the plan would be wrong without.
CHEAP = {
    "LoRA": (Setup("qwen3_vl", FEW, **SMALL), "activations"),
    "all weights": (Setup("qwen3_5", FEW | FULL | CHECKPOINTED | {"algorithm.kl": 0.1}, DELTA, **SMALL), "optimiser"),
    "experts": (Setup("qwen3_vl_moe", FEW | HALF, EXPERTS, **SMALL), "frozen weights"),
    "plain path": (Setup("gemma3", FEW | HALF | PLAIN, **SMALL), "activations"),
    "text": (Setup("qwen3", FEW | CHECKPOINTED, **SMALL | {"side": 0, "vocabulary": 16_384}), "frozen weights"),
    "robot": (
        Setup("qwen2_5_vl", FEW | ROBOT | {"robot.head": "gaussian", "rollout.prompts_per_step": 8}, **SMALL),
        "activations",
    ),
}
ALONE = {name: setup for name, setup in (FITTED | HELD_OUT).items() if "train.backend" not in setup.settings}


@pytest.mark.slow
@pytest.mark.parametrize("name", CHEAP)
def test_the_plan_is_near_the_tracked_peak_of_each_phase(name, tmp_path):
    setup, part = CHEAP[name]
    plan, peaks = compare(setup, setup.build(tmp_path), Ranks())
    for phase, peak in peaks.items():
        assert plan.tensors(phase) == pytest.approx(peak, rel=TOLERANCE)
    assert plan.tensors("update") - plan.phases["update"][part] != pytest.approx(peaks["update"], rel=TOLERANCE)


@pytest.mark.slow
def test_a_whole_run_stays_within_the_card_that_it_chose_its_batches_for():
    setup = HELD_OUT["Qwen3.5, batches chosen for a card of 64 MiB"]
    planned, tracked = measure(setup, Ranks())["whole run"]
    assert planned == pytest.approx(tracked, rel=TOLERANCE)
    assert 0.7 < tracked / (setup.card_mb << 20) < 1


@pytest.mark.long
@pytest.mark.parametrize("name", ALONE)
def test_the_benchmark(name):
    if ALONE[name].needs_bitsandbytes and not find_spec("bitsandbytes"):
        pytest.skip("bitsandbytes is not installed")
    for planned, tracked in measure(ALONE[name], Ranks()).values():
        assert planned == pytest.approx(tracked, rel=TOLERANCE)
