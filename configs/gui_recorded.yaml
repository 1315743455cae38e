# UI-S1's semi-online RL on recorded episodes, after a cold start on them. Name your rows: data.train=episodes.jsonl
model:
  name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  connector: full
data:
  train: null
env:
  max_steps: 1000 # a recording is followed to its end
  history: 0
  syntax: ui_tars
  describe_actions: false # the cold start teaches them
rewards:
  - {name: step_accuracy, weight: 0} # the score to report; the steps' own rewards are what is trained on
algorithm: ui_s1
stages:
  - {steps: 15, algorithm: sft, train: {learning_rate: 3.0e-4, connector_learning_rate: 1.0e-4}}
  - {}
rollout:
  prompts_per_step: 2
  group_size: 4
  max_new_tokens: 128
train:
  steps: 25
  learning_rate: 5.0e-5
  connector_learning_rate: 2.0e-5
  micro_batch_tokens: 1024
eval:
  limit: 50
