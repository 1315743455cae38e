# Classes from a few demonstrations and a reward for all other rows: a short SFT, then RL that keeps exploring.
model:
  name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  connector: full
data:
  train: null
  validation: 0 # every row is trained on, and the last step is reported
  max_pixels: 65536
algorithm: sft
stages:
  - steps: 30
  - algorithm: {name: grpo, advantage: centred, kl: 0.05} # without the KL term, whole classes stop being tried
    train: {learning_rate: 2.0e-4, connector_learning_rate: 5.0e-5, warmup_steps: 5}
rollout:
  prompts_per_step: 4
  group_size: 16
  max_new_tokens: 4
train:
  steps: 130
  learning_rate: 4.0e-4
  connector_learning_rate: 1.0e-4
  schedule: linear
  micro_batch_tokens: 1024
