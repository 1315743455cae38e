# extraction with Qwen3-VL-4B, sized for one 24 GB GPU. It has never been run on one.
model:
  name: Qwen/Qwen3-VL-4B-Instruct
  device: cuda
data:
  train: null
  max_pixels: 1048576 # 1,024 image tokens, for small print
  max_prompt_tokens: 1536
  cache_mb: 8192
  verifier: json
rewards: [verifier]
algorithm: auto
stages:
  - {steps: 20, algorithm: sft, train: {learning_rate: 1.0e-4}} # the labels teach the keys
  - {}
rollout:
  prompts_per_step: 8
  group_size: 8
  max_new_tokens: 512
train:
  steps: 200
  learning_rate: 1.0e-5
  activation_checkpointing: true
eval:
  every: 50
  limit: 300
checkpoint:
  every: 25
