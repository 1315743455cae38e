# SimpleVLA-RL on LIBERO: GRPO on an OpenVLA-OFT, sized for 8 GPUs of 80 GB and 64 CPU cores.
# It has never been run, and no real OpenVLA has been loaded in mmrl. Evaluate the checkpoint before you train it.
# The settings are SimpleVLA-RL's, except that the towers are frozen, and training starts are fresh placements and not
# the stored states that are tested. For one 24 GB card, set model.language=lora and train.backend=ddp.
model:
  name: Haozhan72/Openvla-oft-SFT-libero-spatial-traj1 # cloned from one demonstration a task
  trained_with: {unnorm_key: libero_spatial_no_noops, center_crop: true, num_action_chunks: 8, keep_stop_token: true}
  device: cuda
  language: full
  connector: full
data:
  train: builtin:seeds/train # fresh placements
  eval: builtin:trials/500 # the 50 standard ones of each of the 10 tasks
env:
  name: libero
  options: {suite: libero_spatial, cameras: [agentview], time_limit: 512}
  workers: 8 # for each GPU
  start_timeout: 300
  max_growth_mb: 8192 # a worker keeps a few tasks' scenes
robot:
  head: parallel_tokens
  chunk: 8
  cameras: [agentview]
  orientation: mirrored
  gripper: open_is_1
rewards: [success]
algorithm: # in groups of 8, those with unequal scores are the ones with 10% to 90% success
  name: dapo
  dual_clip: null
rollout:
  prompts_per_step: 64
  group_size: 8
  temperature: 1.6
train:
  backend: fsdp2
  steps: 300
  learning_rate: 5.0e-6
  minibatches: 4 # of 128 episodes
  activation_checkpointing: true
eval:
  every: 25
checkpoint:
  every: 25
