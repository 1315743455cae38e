# Learns from a larger or better model, on rows that need no labels:
#   teacher.name=runs/large data.train=unlabelled.jsonl data.eval=labelled.jsonl
# The prompts are those that the teacher was trained with.
model:
  name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  connector: auto
data:
  train: null
  prompt_template: auto
algorithm: distill
rollout:
  prompts_per_step: 4
  group_size: 4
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
