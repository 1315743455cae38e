# IterResearch: the context is only the question, the latest reply with its report, and the latest result.
# Name your rows and your collection: data.train=rows.jsonl tools.use.0.options.path=passages.jsonl
model:
  name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
data:
  train: null
  prompt_template: >-
    {prompt} You will see only your latest reply and its result. So before each call, write a report of all that you
    have found.
tools:
  use: [search]
  max_calls: 16
  history: 1
rewards: [verifier]
algorithm: iter_research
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
