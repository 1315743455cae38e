# A small SmolVLA, made of SmolVLM2's first layers and a new action expert, clones the toy's expert and then runs RL.
# For one of LeRobot's: model.name=FOLDER model.new_expert=null model.expert_layers=null data.max_pixels=null
model:
  name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  new_expert: smolvla
  expert_layers: 2 # the paper's has 16
  language: frozen
data:
  max_pixels: 65536 # 256 x 256
env:
  name: reach
  workers: 0
robot:
  head: flow_sde
  chunk: 4
  expert_episodes: 32
algorithm: grpo
stages:
  - steps: 300
    algorithm: sft
    rollout: {prompts_per_step: 8}
    train: {learning_rate: 3.0e-4, schedule: cosine, warmup_steps: 10}
  - {}
rollout:
  prompts_per_step: 8
  group_size: 4
train:
  steps: 310
  learning_rate: 5.0e-6
eval:
  limit: 50
checkpoint:
  every: 100
