"""Drives the toy robot through one episode with openpi's own client and runtime, and prints its moves and ending.

It runs with the packages of constraints/openpi.txt, and sends what openpi's LIBERO example sends.
"""

import json
import os
import sys

import numpy as np
from openpi_client.action_chunk_broker import ActionChunkBroker
from openpi_client.runtime.agents.policy_agent import PolicyAgent
from openpi_client.runtime.environment import Environment
from openpi_client.runtime.runtime import Runtime
from openpi_client.websocket_client_policy import WebsocketClientPolicy

from mmrl.robots.envs.reach import Reach
from mmrl.types import Observation, Task


class Robot(Environment):
    def __init__(self, size, seed):
        self.simulator, self.task = Reach(size), Task("task", Observation(()), seed=seed)
        self.moves, self.ending = [], None

    def reset(self):
        self.simulator.start_slot(0, self.task)

    def is_episode_complete(self):
        return self.ending is not None

    def get_observation(self):
        ((camera, state, prompt),) = self.simulator.observe_slots([0])
        raw = camera.source[::-1]  # as OpenGL gives it
        picture = np.ascontiguousarray(raw[::-1, ::-1])
        return {"observation/image": picture, "observation/state": state.values.astype(float), "prompt": prompt}

    def apply_action(self, action):
        self.moves.append(action["actions"].tolist())
        self.ending = self.simulator.move_slots({0: action["actions"]})[0].ending


if __name__ == "__main__":
    address, size, seed = sys.argv[1:]
    client, robot = WebsocketClientPolicy(address, api_key=os.environ["ROBOT_KEY"]), Robot(int(size), int(seed))
    agent = PolicyAgent(ActionChunkBroker(client, action_horizon=client.get_server_metadata()["chunk"]))
    Runtime(robot, agent, subscribers=[], max_episode_steps=robot.simulator.time_limit).run()
    try:
        client.infer({})
    except RuntimeError as error:
        print(json.dumps({"moves": robot.moves, "ending": robot.ending, "error": str(error)}))
