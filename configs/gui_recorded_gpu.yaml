# gui_recorded with Qwen3-VL-4B, sized for one 24 GB GPU. It has never been run on one.
model:
  name: Qwen/Qwen3-VL-4B-Instruct
  device: cuda
  connector: lora
data:
  train: null
  max_pixels: 1048576 # 1,024 image tokens
  cache_mb: 8192
env:
  max_steps: 1000 # a recording is followed to its end
  history: 1
rewards:
  - {name: step_accuracy, weight: 0} # the score to report; the steps' own rewards are what is trained on
algorithm: ui_s1
rollout:
  prompts_per_step: 8
  group_size: 4
  max_new_tokens: 256
train:
  steps: 200
  learning_rate: 1.0e-5
  activation_checkpointing: true
eval:
  every: 50
  limit: 100
checkpoint:
  every: 25
