# Teaches a small model to box one large object: SFT on the labels, then RL on overlap. data.train=boxes.jsonl
# It trades detail for speed on a CPU. For small objects, or a model that already grounds, start from grounding_gpu.
model:
  name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  connector: full # a frozen one loses most of where things are
  tower_layers: 2 # and so does the tower's last layer
  coordinates: 9 # one digit, and so one token, a coordinate
data:
  train: null
  max_pixels: 4096 # 64 x 64, which is one image token
  augment: [flip, flip_vertical, transpose] # leave out where prompts say "left" or "upper"
rewards: [verifier]
algorithm: grpo
stages:
  - steps: 250
    algorithm: sft
    train: {learning_rate: 2.0e-4, connector_learning_rate: 3.0e-4}
  - steps: 200
    algorithm: sft
    data.augment: [flip, flip_vertical, transpose, crop]
    train: {learning_rate: 2.0e-4, connector_learning_rate: 3.0e-4, schedule: linear}
  - {}
rollout:
  prompts_per_step: 4
  group_size: 8
  max_new_tokens: 24 # one box; allow about 30 tokens an object for detection
  temperature: 0.7
train:
  steps: 480
  learning_rate: 2.0e-5
  connector_learning_rate: 3.0e-5
  warmup_steps: 5
  micro_batch_tokens: 1024
eval:
  limit: 100
checkpoint:
  every: 50
