# Start the app with `python envs/todo/app.py`. Then: mmrl check envs/todo/recipe.yaml
model:
  connector: full
  coordinates: 100
data:
  train: tasks.jsonl
  max_pixels: 65536
env:
  name: hooks.py:TodoList
  instances: [http://127.0.0.1:8001, http://127.0.0.1:8002]
  options: {login: login.json, viewport: [320, 240], settle: 0.1}
  max_steps: 4
  history: 0
  describe_actions: false
algorithm: gigpo
stages:
  - {steps: 15, algorithm: sft, train: {learning_rate: 3.0e-4}}
  - {}
rollout:
  prompts_per_step: 2
  group_size: 4
  max_new_tokens: 24
train:
  steps: 20
  learning_rate: 5.0e-5
  connector_learning_rate: 2.0e-5
