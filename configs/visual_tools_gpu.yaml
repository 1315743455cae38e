# visual_tools with Qwen3-VL-4B, which calls tools with no cold start. Sized for one 40 GB GPU, and never run on one.
model:
  name: Qwen/Qwen3-VL-4B-Instruct
  device: cuda
data:
  train: builtin:digit_pages/train
  max_pixels: 262144 # 256 image tokens, for the whole image and for each zoom
  cache_mb: 8192
tools:
  use: [zoom]
  max_calls: 3
rewards:
  - verifier
  - {name: tool_success, weight: 0.5} # or it learns to guess, which is shorter
  - {name: tool_cost, weight: 0.05}
algorithm: auto
rollout:
  prompts_per_step: 8
  group_size: 8
  max_new_tokens: 256
train:
  steps: 200
  learning_rate: 1.0e-5
  activation_checkpointing: true
eval:
  every: 50
  limit: 300
checkpoint:
  every: 25
