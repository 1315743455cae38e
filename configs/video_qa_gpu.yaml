# video_qa with Qwen3-VL-4B, sized for one 40 GB GPU. It has never been run on one.
model:
  name: Qwen/Qwen3-VL-4B-Instruct
  device: cuda
data:
  train: builtin:digit_clips/train
  max_prompt_tokens: 4096
  cache_mb: 8192
video:
  fps: 2
  max_tokens: 3072
  max_pixels: 131072 # 128 tokens for two frames, so up to 48 frames
  cache_mb: 4096
rewards: [verifier]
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
