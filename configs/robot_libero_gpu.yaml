# π_RL on LIBERO: PPO with Flow-SDE on a pretrained π0.5's action expert, sized for one 40 GB GPU and 16 CPU cores.
# It has never been run, and its checkpoint has never been loaded in mmrl. The settings are RLinf's, which reports 84.6%
# before RL and 99.6% after. But RLinf trains on the stored states that it tests on, and this recipe on fresh ones.
# Its tokenizer, google/paligemma-3b-pt-224, is gated: accept its terms and log in.
model:
  name: RLinf/RLinf-Pi05-LIBERO-SFT # cloned from few demonstrations, so that RL has something to gain
  device: cuda
  language: frozen
  expert: full
data:
  train: builtin:seeds/train # fresh placements
  eval: builtin:trials/500 # the 50 standard ones of each of the 10 tasks
  cache_mb: 16384
env:
  name: libero
  options: {suite: libero_spatial, time_limit: 240} # the standard limit is 220
  workers: 16
  start_timeout: 300
  max_growth_mb: 8192 # a worker keeps a few tasks' scenes
robot:
  head: flow_sde
  chunk: 5
  flow_steps: 3
  cameras: [agentview, eye_in_hand]
  orientation: mirrored
rewards: [success]
algorithm:
  name: ppo
  ratio: chunk
  dual_clip: 3
  value_clip: 0.2
rollout:
  prompts_per_step: 512
  group_size: 1
train:
  steps: 200
  learning_rate: 5.0e-6
  value_learning_rate: 1.0e-4
  weight_decay: 0.01
  minibatches: 12 # of at most 2,048 chunks
eval:
  every: 50
checkpoint:
  every: 10
