# Boxes around what a prompt names: SFT on the labels, then RL on overlap. Name your rows: data.train=boxes.jsonl
# This model was never taught to box. It sees and writes as coarsely as your boxes allow, since it then learns soonest.
model:
  name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  connector: full # a frozen one loses most of where things are
  tower_layers: auto
  coordinates: coarsest
data:
  train: null
  max_pixels: auto
  augment: [flip, flip_vertical, transpose, crop] # only of rows whose label then still holds
rewards: [verifier]
algorithm: grpo
stages:
  - steps: 320
    algorithm: sft
    train: {learning_rate: 3.0e-4, connector_learning_rate: 2.0e-4}
  - data.augment: [flip] # SFT teaches the likeliest box, and RL the one that overlaps most on images as they come
rollout:
  prompts_per_step: 4
  group_size: 8
  max_new_tokens: auto
train:
  steps: 380
  learning_rate: 1.0e-4
  connector_learning_rate: 5.0e-5
  schedule: linear
  warmup_steps: 5
  micro_batch_tokens: 1024
eval:
  limit: 100
checkpoint:
  every: 50
