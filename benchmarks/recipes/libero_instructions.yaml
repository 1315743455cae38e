# Two of libero_goal's tasks, which share a scene, so that only the instruction tells them apart: "put the cream cheese
# in the bowl" and "put the bowl on the plate". A head on the frozen model clones their scripted experts.
model:
  name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  language: frozen
data:
  validation: 0 # every row is trained on, and the last step is reported
  train: builtin:seeds/train # fresh placements
  eval: builtin:trials/20 # the first 10 of each task's 50 standard ones
  max_pixels: 16384
env:
  name: libero
  options: {suite: libero_goal, tasks: [6, 8], size: 128, cameras: [agentview], shadows: false}
  workers: 0
  start_timeout: 300
  timeout: 300
robot:
  head: gaussian
  chunk: 48 # the first includes the grasp. In chunks of 8, it missed the object
  reads: [language]
  grid: 1
  proprioception: [0, 1, 2, 6] # the hand's position, and one finger's
  gripper: binary
  expert_episodes: 40
rewards: [success]
algorithm: sft
rollout:
  prompts_per_step: 8
train:
  steps: 400
  learning_rate: 2.0e-3
  schedule: linear
checkpoint:
  every: 400
