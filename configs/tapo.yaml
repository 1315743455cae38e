# TAPO: DAPO with search and Python, on sources of facts and of arithmetic. No call is rewarded for itself.
# Name your rows and your collection: data.train=rows.jsonl tools.use.0.options.path=passages.jsonl
model:
  name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
data:
  train: null
tools:
  use: [search, python]
  max_calls: 4
  timeout: 30
rewards: [verifier]
algorithm: dapo
rollout:
  prompts_per_step: 4
  group_size: 8
  max_new_tokens: 256
train:
  steps: 200
  learning_rate: 3.0e-5
  micro_batch_tokens: 1024
eval:
  limit: 200
