# Questions about videos: a cold start on the rows' demonstrations or labels, then RL. By default, generated clips
# in which the order of three handwritten digits decides the answer.
model:
  name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  connector: full
data:
  train: builtin:digit_clips/train
rewards: [verifier]
algorithm: auto
stages:
  - steps: 80
    algorithm: sft
    rollout: {prompts_per_step: 4}
    train: {learning_rate: 2.0e-4, connector_learning_rate: 5.0e-5, warmup_steps: 5}
  - {}
rollout:
  prompts_per_step: 8
  group_size: 4
  max_new_tokens: 64
train:
  steps: 92
  learning_rate: 3.0e-5
  connector_learning_rate: 2.0e-5
  schedule: linear
  micro_batch_tokens: 1024
eval:
  limit: 150
