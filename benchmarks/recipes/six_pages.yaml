# One policy for several of MiniWoB's pages, which its rows name: SFT on the experts' episodes, then RL.
model:
  name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  connector: full # a frozen one loses most of where things are
  tower_layers: 2 # and so does the tower's last layer
  coordinates: 20 # fine enough for a dialog's "x"
data:
  validation: 0 # every row is trained on, and the last step is reported
  max_pixels: 16384 # 128 x 128, which is four image tokens
env:
  name: miniwob
  max_steps: 5
  history: 0
  syntax: ui_tars # the shortest one
  describe_actions: false # the demonstrations teach them
  workers: 4
  deterministic: true
rewards: [success]
algorithm: sft
stages:
  - steps: 300
  - algorithm: {name: guided, sft_burst: 0}
    train: {learning_rate: 5.0e-5, connector_learning_rate: 5.0e-5}
rollout:
  prompts_per_step: 4
  group_size: 4
  max_new_tokens: 24
train:
  steps: 320
  learning_rate: 3.0e-4
  connector_learning_rate: 3.0e-4
  schedule: linear
  warmup_steps: 5
  micro_batch_tokens: 1024
eval:
  limit: 240
