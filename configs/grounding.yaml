# Boxes around what a prompt names: SFT on the labels, then RL on overlap. Name your rows: data.train=boxes.jsonl
model:
  name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  connector: full # a frozen one loses most of where things are
data:
  train: null
rewards: [verifier]
algorithm: auto
stages:
  - steps: 450 # this model was never taught to box
    algorithm: sft
    train: {learning_rate: 2.0e-4, connector_learning_rate: 3.0e-4}
  - {}
rollout:
  prompts_per_step: 4
  group_size: 8
  max_new_tokens: 512 # an object of a detection takes about 35
train:
  steps: 480
  learning_rate: 2.0e-5
  connector_learning_rate: 3.0e-5
  warmup_steps: 5
  micro_batch_tokens: 1024
eval:
  limit: 100
checkpoint:
  every: 50
