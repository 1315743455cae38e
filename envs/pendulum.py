"""A robot of your own: a pendulum that must be swung to a mark, which only its camera shows.

mmrl train robot_reach run.dir=runs/pendulum env=envs/pendulum.py:Pendulum robot.expert_episodes=32
"""

import math
import random

import PIL.Image
import PIL.ImageDraw

import mmrl


class Pendulum(mmrl.RobotEnv):
    low, high = [-2.0], [2.0]  # the torque
    time_limit = 24

    def start(self, task):
        self.angle, self.speed = 0.0, 0.0
        drawn = random.Random(task.seed)
        self.mark = drawn.choice([-1, 1]) * drawn.uniform(0.5, 1.2)

    def observe(self):
        picture = PIL.Image.new("RGB", (64, 64), "white")
        draw = PIL.ImageDraw.Draw(picture)
        draw.circle(self.tip(self.mark), 6, "red")
        draw.line([(32, 24), self.tip(self.angle)], "black", 3)
        return [mmrl.Camera(picture), mmrl.RobotState([self.angle, self.speed]), "Hold the pendulum at the mark."]

    def move(self, values):
        self.speed += 0.2 * (values[0] - math.sin(self.angle) - 2 * self.speed)
        self.angle += 0.4 * self.speed
        held = abs(self.angle - self.mark) < 0.15 and abs(self.speed) < 0.1
        return mmrl.Transition(ending="success" if held else None)

    def expert(self):
        return [math.sin(self.mark) + 0.5 * (self.mark - self.angle)]

    def tip(self, angle):
        return 32 + 26 * math.sin(angle), 24 + 26 * math.cos(angle)
