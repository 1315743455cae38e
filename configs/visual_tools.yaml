# A policy that zooms in before it answers: a cold start on the rows' evidence, then RL. By default, generated pages
# with tiny digits.
model:
  name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  connector: full # a frozen one loses most of where things are
data:
  train: builtin:digit_pages/train
tools: [zoom]
rewards:
  - verifier
  - {name: evidence, weight: 0.2}
algorithm: auto
stages:
  - steps: 100
    algorithm: sft
    rollout: {prompts_per_step: 4}
    train: {learning_rate: 2.0e-4, connector_learning_rate: 3.0e-4}
  - train: {schedule: linear}
rollout:
  prompts_per_step: 8
  group_size: 4
  max_new_tokens: 64
train:
  steps: 130
  learning_rate: 3.0e-5
  connector_learning_rate: 1.0e-4
  warmup_steps: 5
  micro_batch_tokens: 1024
eval:
  limit: 200
