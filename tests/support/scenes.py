"""An environment whose scenes are slow to build. Workers load this file by its path."""

import os
from pathlib import Path

import mmrl


class Scenes(mmrl.Env):
    """Keeps the latest scenes of the column `scene`, and logs each that it builds."""

    def __init__(self, log, kept=1, megabytes=0):
        self.log, self.kept_scenes, self.megabytes, self.built = Path(log), kept, megabytes, {}

    def scene_key(self, task):
        if task.columns["scene"] == "wrong":
            raise mmrl.InputError("there is no such scene.")
        return task.columns["scene"]

    def reset(self, task):
        scene = self.scene_key(task)
        if scene not in self.built:
            with self.log.open("a") as log:
                print(os.getpid(), scene, file=log)
        self.built[scene] = self.built.pop(scene, None) or b"x" * (self.megabytes << 20)
        self.built = dict(list(self.built.items())[-self.kept_scenes :])
        return f"Scene {scene}, seed {task.seed}."

    def step(self, action):
        return mmrl.Transition(ending="success")
