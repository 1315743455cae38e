# Trains the model behind an agent of your own, which calls it as an OpenAI-compatible server:
#   env=my_agent.py:agent data.train=rows.jsonl
model:
  name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
data:
  train: null
env:
  history: null # the agent decides what the model sees
  workers: 8
rewards: [return] # what the agent returns. If that is its answer, use [verifier]
algorithm: grpo
rollout:
  prompts_per_step: 4
  group_size: 8
  max_new_tokens: 256
train:
  steps: auto
  learning_rate: auto
  micro_batch_tokens: 1024
eval:
  limit: 200
