# gui_grounding with Qwen3-VL-4B, sized for one 24 GB GPU. It has never been run on one.
model:
  name: Qwen/Qwen3-VL-4B-Instruct
  device: cuda
  connector: lora
data:
  train: null
  max_pixels: 2097152 # 2,048 image tokens, which hold a 1920 x 1080 screen
  max_prompt_tokens: 2560
  cache_mb: 8192
  verifier: point
rewards: [verifier]
algorithm: auto
rollout:
  prompts_per_step: 8
  group_size: 8
  max_new_tokens: 64
train:
  steps: auto
  patience: 3
  learning_rate: auto
  schedule: auto
  activation_checkpointing: true
eval:
  validate_every: auto
  limit: 300
checkpoint:
  every: 25
