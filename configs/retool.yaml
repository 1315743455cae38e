# ReTool: a cold start on demonstrations that call Python, then RL with DAPO's clipping and a smaller penalty for a
# wrong answer that tried code. Name your rows: data.train=rows.jsonl
model:
  name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
data:
  train: null
tools:
  use: [python]
  max_calls: 8
  timeout: 30
rewards: [verifier, retool]
algorithm: {name: dapo, sampling: fresh}
stages:
  - {steps: 50, algorithm: sft, train: {learning_rate: 2.0e-4}}
  - {}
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
