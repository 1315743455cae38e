# Amounts on receipts, where a wrong answer costs more than none: SFT on demonstrations, then RL on that price.
model:
  name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  connector: full
data:
  train: null
  validation: 0 # every row is trained on, and the last step is reported
  max_pixels: 65536 # 256 x 256, at which an amount can be read and a whole receipt seldom
  prompt_template: "{prompt} Or say unsure."
rewards: [../../rewards/abstention.py:abstention]
algorithm: sft
stages:
  - steps: 40
  - algorithm: {name: grpo, advantage: centred, sft: constant, sft_weight: 0.5} # or "unsure" dies out before it pays
    train: {learning_rate: 1.0e-4, connector_learning_rate: 2.0e-5}
rollout:
  prompts_per_step: 4
  group_size: 8
  max_new_tokens: 10
train:
  steps: 75
  learning_rate: 4.0e-4
  connector_learning_rate: 1.0e-4
  schedule: linear
  micro_batch_tokens: 1024
