# Reasoning between think tags, learned by RL as in DeepSeek-R1. Name your rows: data.train=rows.jsonl
# Rows that have a worked `demonstration` are imitated where rollouts fail. A model this small needs some.
model:
  name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  connector: auto
data:
  train: null
  prompt_template: >-
    {prompt} First reason between <think> and </think>. Then give only the final answer between <answer> and </answer>.
  demonstrations: rows # a bare label would teach it to skip the thought
rewards:
  - verifier
  - {name: format, weight: 0.1, options: {style: think_answer}}
  - {name: overlong, weight: 0.5}
algorithm: auto
rollout:
  prompts_per_step: 4
  group_size: 8
  max_new_tokens: 256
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
