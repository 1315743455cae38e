"""Robots for tests. Workers load this file by its path, so it imports nothing heavy."""

import os
from pathlib import Path

import numpy as np

import mmrl
from mmrl.robots.envs.reach import Reach

CORNERS = [[(255, 0, 0), (0, 255, 0)], [(0, 0, 255), (255, 255, 0)]]
HEADS = ("gaussian", "bins", "flow_sde", "flow_noise")
TOKEN_HEADS = ("tokens", "parallel_tokens")


def robot_named(name):
    return f"{Path(__file__)}:{name}"


def corners(side=32):
    return np.array(CORNERS, np.uint8).repeat(side // 2, 0).repeat(side // 2, 1)


class Slider(mmrl.RobotEnv):
    """It must slide to 6. Its moves have a lopsided range, and each is rewarded with 1."""

    low, high, gripper_open, time_limit = (0.0, -1.0), (4.0, 1.0), -1.0, 5
    packages = ("numpy",)

    def start(self, task):
        self.place, self.moves, self.task = 0.0, 0, task

    def observe(self):
        frame = (corners() * float(os.environ.get("SLIDER_LIGHT", 1))).astype(np.uint8)
        return [
            mmrl.Camera(frame, "front"),
            mmrl.Camera(frame // 2, "wrist"),
            mmrl.RobotState([self.place, 7]),
            "Slide.",
        ]

    def move(self, values):
        self.place, self.moves = self.place + values[0] * float(os.environ.get("SLIDER_GAIN", 1)), self.moves + 1
        won = self.moves == self.task.columns["wins_at"] if "wins_at" in self.task.columns else self.place >= 6
        return mmrl.Transition(reward=1, ending="success" if won else None)

    def expert(self):
        return [1.5 + self.moves / 2, 1]


class Arm(Slider):
    """It has the camera of the manual's example."""

    def observe(self):
        return [mmrl.Camera(corners(), "base_camera"), mmrl.RobotState([self.place, 7]), "Push."]


class Unaided(Slider):
    expert = mmrl.RobotEnv.expert


class Clueless(Slider):
    def expert(self):
        return None


class TwoCameras(mmrl.RobotEnv):
    """Its pictures are not square, and its bounds are too wide to clip a policy's moves. It succeeds in two."""

    low, high, time_limit = (-99.0,) * 6, (99.0,) * 6, 2

    def start(self, task):
        self.moves = 0

    def observe(self):
        front, wrist = mmrl.Camera(corners()[4:], "front"), mmrl.Camera(corners()[:, 4:], "wrist")
        return [front, wrist, mmrl.RobotState(np.linspace(0, self.moves, 6)), "Wave."]

    def move(self, values):
        self.moves += 1
        return mmrl.Transition(reward=float(values[0]), ending="success" if self.moves == 2 else None)

    def expert(self):
        return np.linspace(-1, 1 + self.moves, 6) + self.moves


class Pusher(Slider):
    """It says what it is as ManiSkill does, and has the state of that simulator's files."""

    env_id, time_limit = "PushCube-v1", 4

    def __init__(self, control_mode="pd_ee_delta_pos"):
        self.control_mode = control_mode

    def observe(self):
        return [mmrl.Camera(corners(), "base_camera"), mmrl.RobotState([self.place] * 8), "Push."]


class Crashing(Reach):
    def start_slot(self, slot, task):
        if task.seed == 13 and "CRASH_ONCE" not in os.environ:
            raise mmrl.InputError("there is no such scene.")
        super().start_slot(slot, task)

    def move_slots(self, moves):
        if (mark := Path(os.environ.get("CRASH_ONCE", "absent"))).exists():
            mark.unlink()
            os._exit(3)
        return super().move_slots(moves)
