# IKEA: search only for what the model does not know. Mix rows that it can answer with rows that it cannot.
# Name your rows and your collection: data.train=rows.jsonl tools.use.0.options.path=passages.jsonl
model:
  name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
data:
  train: null
tools:
  use: [search]
  max_calls: 3
rewards: [verifier, ikea]
algorithm: grpo
rollout:
  prompts_per_step: 4
  group_size: 8
  max_new_tokens: 128
train:
  steps: 200
  learning_rate: 3.0e-5
  micro_batch_tokens: 1024
eval:
  limit: 200
