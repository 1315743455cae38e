# Questions about your own images. Name your rows: data.train=rows.jsonl
# Each `auto` is derived from the rows, and printed.
model:
  name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  connector: auto
data:
  train: null
  prompt_template: auto
algorithm: auto
rollout:
  prompts_per_step: 4
  group_size: 8
  max_new_tokens: auto
train:
  steps: auto
  patience: 3
  learning_rate: auto
  connector_learning_rate: auto
  schedule: auto
  micro_batch_tokens: 1024
eval:
  validate_every: auto
  limit: 200
