# Trains a reward model, which grades responses with Yes or No. Name your rows: data.train=pairs.jsonl
# Each `auto` is derived from the rows, and printed.
model:
  name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  connector: auto
data:
  train: null
  responses: rows # `chosen` and `rejected`, or `response` and `correct`. Or `labels`, or a run's folder
algorithm: reward_model
rollout:
  prompts_per_step: 8
  max_new_tokens: 8
train:
  steps: auto
  patience: 3
  learning_rate: auto
  connector_learning_rate: auto
  schedule: auto
eval:
  validate_every: auto
  limit: 400
