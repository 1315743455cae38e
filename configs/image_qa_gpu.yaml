# image_qa with Qwen3-VL-4B, sized for one 24 GB GPU. It has never been run on one.
model:
  name: Qwen/Qwen3-VL-4B-Instruct
  device: cuda
data:
  train: null
  prompt_template: auto
  max_pixels: 589824 # 576 image tokens
  max_prompt_tokens: 1024
  cache_mb: 8192
algorithm: auto
rollout:
  prompts_per_step: 8
  group_size: 8
  max_new_tokens: 256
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
