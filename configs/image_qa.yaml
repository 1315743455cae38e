# Questions about your own images. Name your rows: data.train=rows.jsonl
model:
  name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
data:
  train: null
algorithm: grpo
rollout:
  prompts_per_step: 4
  group_size: 8
  max_new_tokens: 32
train:
  steps: 50
  learning_rate: 1.0e-4
  micro_batch_tokens: 1024
eval:
  limit: 200
