# Clones a robot's demonstrations with no simulator: mmrl train robot_cloning data.train=FOLDER
model:
  name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  language: frozen
data:
  max_pixels: 65536 # 256 x 256
robot:
  head: gaussian
  reads: [tower, language]
algorithm: sft
rollout:
  prompts_per_step: 4 # episodes
train:
  steps: 500
  learning_rate: 1.0e-3
  schedule: cosine
eval:
  limit: 0
checkpoint:
  every: 50
