"""A robot's episode as its policy sees it: only the latest observation, in the policy's own conventions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mmrl.config.robot import RobotConfig
from mmrl.config.schema import Config
from mmrl.errors import InputError, InvalidAction
from mmrl.models.renderer import PromptRenderer
from mmrl.robots.conventions import as_seen, normalised, proprioception, state_of, to_chunk, to_controls
from mmrl.rollout.transcript import Interface, Transcript
from mmrl.syntax.commands import Actions
from mmrl.types import Action, Camera, Context, Given, Observation, RobotState, Step, Task, Text


def open_interface(renderer: PromptRenderer, config: Config, actions: Actions) -> Interface:
    if config.robot.head:
        return RobotInterface(renderer, config.env, actions, config.robot)
    return Interface(renderer, config.env, actions)


@dataclass(frozen=True)
class RobotInterface(Interface):
    robot: RobotConfig

    def begin(self, task: Task, observation: Observation) -> Transcript:
        shown = (as_seen(observation, self.robot),)
        return RobotTranscript(self, task, shown, (), self.context(task, shown, ()))

    def context(self, task: Task, observations: Sequence[Observation], taken: Sequence[Action]) -> Context:
        (shown,), robot = observations, self.robot
        instruction = (task.prompt.text or shown.text).strip()
        if not instruction and "language" in robot.reads:
            raise InputError("the robot has no instruction. Give one as the task's prompt, or in the observation.")
        state = normalised(proprioception(state_of(shown), robot), robot.settled.state)
        return self.renderer.observe(Observation((*shown.images, Text(instruction))), state.tolist())

    def demonstration(self, task: Task, seed: int) -> tuple[Step, ...]:
        """A step a chunk. The seed decides where the first begins, so that in time every frame is used."""
        trajectory, robot = task.trajectory, self.robot
        assert trajectory is not None
        stride, horizon = max(1, robot.chunk // trajectory.every), self.renderer.horizon or robot.chunk
        moves = to_chunk(trajectory.moves, robot, converted=trajectory.orientation is None)
        steps = []
        for index in range(seed % min(stride, len(trajectory.states)), len(trajectory.states), stride):
            cameras = (Camera(trajectory.cameras[name][index], name) for name in robot.settled.cameras)
            recorded = Observation((*cameras, RobotState(trajectory.states[index])))
            shown = as_seen(recorded, robot, trajectory.orientation or robot.orientation)
            chunk = moves[index * trajectory.every :][:horizon]
            steps.append(Step(self.context(task, [shown], ()), Action(chunk=chunk)))
        return tuple(steps)


@dataclass(frozen=True, eq=False)
class RobotTranscript(Transcript):
    interface: RobotInterface

    def after(self, action: Action, observation: Observation) -> Transcript:
        """An instruction holds until there is another."""
        kept = () if observation.text else (Text(self.observations[0].text),)
        return self.interface.begin(self.task, Observation((*observation.parts, *kept)))

    def read(self, action: Action) -> Action:
        if action.controls is not None or action.chunk is None:
            return action
        return replace(action, controls=to_controls(action.chunk, self.interface.robot))

    def write(self, given: Given) -> Action:
        if not isinstance(given, np.ndarray):
            raise InvalidAction("A robot is given moves, not text. Put its demonstrations in data.demonstrations.")
        return Action(chunk=to_chunk(given, self.interface.robot), controls=given)

    def arbitrary(self) -> Action:
        """The middle of the policy's range."""
        robot = self.interface.robot
        return self.read(Action(chunk=np.zeros((robot.chunk, len(robot.settled.low)), np.float32)))
