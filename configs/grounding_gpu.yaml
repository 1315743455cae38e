# grounding with Qwen3-VL-4B, sized for one 24 GB GPU. It has never been run on one.
model:
  name: Qwen/Qwen3-VL-4B-Instruct
  device: cuda
  connector: lora
data:
  train: null
  max_pixels: 589824 # 576 image tokens
  max_prompt_tokens: 1024
  cache_mb: 8192
rewards: [verifier]
algorithm: auto
stages:
  - {steps: 20, algorithm: sft, train: {learning_rate: 1.0e-4}} # the labels teach the form of an answer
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
