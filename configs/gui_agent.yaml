# An agent in live Chromium: a short cold start on an expert's episodes, then RL. By default, MiniWoB's click-test.
model:
  name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  connector: full # a frozen one loses most of where things are
  coordinates: 100
data:
  max_pixels: 65536
env:
  name: miniwob
  options: {page: click-test}
  max_steps: 1 # one click, with no second try
  history: 0
  syntax: ui_tars # the shorter one
  describe_actions: false # the demonstrations teach them, and the list would triple the prompt
  workers: 4
  deterministic: true # on a CPU the policy is the slow part, and it gains from full batches
rewards: [success]
algorithm: grpo
stages:
  - {steps: 40, algorithm: sft, train: {learning_rate: 3.0e-4, connector_learning_rate: 1.0e-4}}
  - {}
rollout:
  prompts_per_step: 8
  group_size: 8
  max_new_tokens: 20
  temperature: 1.3
train:
  steps: 80
  learning_rate: 5.0e-5
  connector_learning_rate: 2.0e-5
  micro_batch_tokens: 1024
eval:
  limit: 200
