# Fields of forms and receipts, as JSON. Name your rows: data.train=receipts.jsonl
model:
  name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
data:
  train: null
  verifier: json
rewards: [verifier]
algorithm: auto
stages:
  - {steps: 20, algorithm: sft, train: {learning_rate: 3.0e-4}} # the labels teach the keys, which RL would have to guess
  - {}
rollout:
  prompts_per_step: 4
  group_size: 8
  max_new_tokens: 128
train:
  steps: 60
  learning_rate: 1.0e-4
  micro_batch_tokens: 1024
eval:
  limit: 100
