# Questions about videos. By default, generated clips in which the order of three handwritten digits decides the answer.
# It trades detail for speed on a CPU. For real footage, raise video.frames and data.max_pixels, or start from video_qa_gpu.
model:
  name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  connector: full
data:
  train: builtin:digit_clips/train
  max_pixels: 16384 # 128 x 128, which is 4 tokens a frame
video:
  frames: 4
rewards: [verifier]
algorithm: grpo
rollout:
  prompts_per_step: 8
  group_size: 8
  max_new_tokens: 16
  temperature: 0.7
train:
  steps: 40
  learning_rate: 1.0e-4
  connector_learning_rate: 5.0e-5
  micro_batch_tokens: 512
eval:
  limit: 200
