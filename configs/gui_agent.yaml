# An agent in live Chromium: RL, and SFT on an expert's episodes where it fails. By default, MiniWoB's click-test.
model:
  name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  connector: full # a frozen one loses most of where things are
env:
  name: miniwob
  options: {page: click-test}
  max_steps: 8
  history: 1
  syntax: ui_tars # the shorter one
  workers: 8
  deterministic: true # on a CPU the policy is the slow part, and it gains from full batches
rewards: [success]
algorithm: auto
rollout:
  prompts_per_step: 4
  group_size: 4
  max_new_tokens: 64
train:
  steps: 140
  learning_rate: 3.0e-4
  connector_learning_rate: 3.0e-4
  schedule: linear
  warmup_steps: 5
  micro_batch_tokens: 1024
eval:
  limit: 200
