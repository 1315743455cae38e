# SmolVLM2-256M learns handwritten digits in minutes on a CPU, by SFT on their labels and by RL.
model:
  name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  connector: full
data:
  train: builtin:digits/train
  eval: builtin:digits/test
  max_pixels: 65536 # 256 x 256, which is 16 image tokens
rewards:
  - number
  - {name: overlong, weight: 0.5, options: {buffer: 4}} # or RL alone learns to talk on until it is cut off
algorithm: auto
rollout:
  prompts_per_step: 4
  group_size: 8
  max_new_tokens: 8
train:
  steps: 72
  learning_rate: auto
  connector_learning_rate: auto
  schedule: auto
  micro_batch_tokens: 512
