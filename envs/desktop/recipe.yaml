# Press the button in a real Tk window, quickly on a CPU. After `scripts/setup.sh desktop`: mmrl train envs/desktop/recipe.yaml
model:
  name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  connector: full # a frozen one loses most of where things are
  tower_layers: 2 # and so does the tower's last layer
  coordinates: 9 # one digit, and so one token, a coordinate
data:
  validation: 0 # every row is trained on, and the last step is reported
  max_pixels: 4096 # 64 x 64, which is one image token
  prompt_template: Click the button.
env:
  name: hooks.py:PressButton
  max_steps: 1 # one click, with no second try
  history: 0
  syntax: ui_tars # the shortest one
  describe_actions: false # the demonstrations teach them
  workers: 4
  deterministic: true # on a CPU the policy is the slow part, and it gains from full batches
rewards: [success]
algorithm: auto
rollout:
  prompts_per_step: 4
  group_size: 4
  max_new_tokens: 20
train:
  steps: 140
  learning_rate: 3.0e-4
  connector_learning_rate: 3.0e-4
  schedule: linear
  warmup_steps: 5
  micro_batch_tokens: 1024
eval:
  limit: 200
