"""What ManiSkill's tasks lack: instructions, and scripted experts for the control mode pd_ee_delta_pos."""

from collections.abc import Callable
from typing import Any

import numpy as np

INSTRUCTIONS = {
    "LiftPegUpright-v1": "Stand the peg upright on the table.",
    "PegInsertionSide-v1": "Pick up the peg and insert its orange end into the hole in the box.",
    "PickCube-v1": "Pick up the red cube and hold it at the goal.",
    "PickCubeSO100-v1": "Pick up the red cube and hold it at the goal.",
    "PlaceSphere-v1": "Place the sphere in the bin.",
    "PlugCharger-v1": "Pick up the charger and plug it into the socket.",
    "PokeCube-v1": "Pick up the peg and poke the red cube onto the target with it.",
    "PullCube-v1": "Pull the cube onto the target.",
    "PullCubeTool-v1": "Pick up the L-shaped tool and pull the cube within reach with it.",
    "PushCube-v1": "Push the cube onto the target.",
    "PushT-v1": "Push the T-shaped block until it covers its outline.",
    "RollBall-v1": "Roll the ball onto the target.",
    "StackCube-v1": "Stack the red cube on the green cube and let go.",
    "StackPyramid-v1": "Put the red cube next to the green cube, and stack the blue cube on both.",
}

_STRIDE = 0.1  # metres, for a value of 1
_OPEN, _SHUT = 1, -1


def _push(sim: Any) -> Any:
    hand, cube, goal = map(_place, (sim.agent.tcp, sim.obj, sim.goal_region))
    ahead, aside, above = hand - cube
    if -0.07 < ahead < -0.01 and abs(aside) < 0.02 and above < 0.02:
        return _move(np.array([goal[0] - 0.05, cube[1], cube[2]]) - hand, _SHUT)
    way = cube - (0.05, 0, 0) - hand
    way[2] += min(np.linalg.norm(way[:2]), 0.05)  # or the hand would come down on the cube
    return _move(way, _SHUT)


def _pick(sim: Any) -> Any:
    hand, cube, goal = map(_place, (sim.agent.tcp, sim.cube, sim.goal_site))
    # Until the first move, contacts are those of the episode before.
    if sim.elapsed_steps[0] and sim.agent.is_grasping(sim.cube)[0]:
        return _move(goal - cube, _SHUT)
    way = cube - hand
    if np.linalg.norm(way[:2]) > 0.015:
        way[2] += 0.04
    return _move(way, _SHUT if np.linalg.norm(way) < 0.01 else _OPEN)


def _place(body: Any) -> Any:
    return body.pose.p[0].cpu().numpy()


def _move(way: Any, gripper: int) -> Any:
    return np.append((way / _STRIDE).clip(-1, 1), gripper)


EXPERTS: dict[str, Callable[[Any], Any]] = {"PushCube-v1": _push, "PickCube-v1": _pick}
