# SiT-B/2 on ImageNet at 256×256, in latents, with representation alignment (Yu et al. 2024) and Muon. The learning
# rate and the duration are a starting point, and have not been tuned.
data:
  source: ILSVRC/imagenet-1k
  channels: 3
  conditional: true
  resolution: 256
  mirror: true
  vae: stabilityai/sd-vae-ft-ema
  latent_mean: [0, 0, 0, 0]
  latent_std: [2.745, 2.745, 2.745, 2.745]  # the model then sees the usual 0.18215·z
model:
  arch: dit
  size: b
  patch_size: 2
method:
  prediction_type: velocity
  data_time: 1
  times: uniform
  repa_weight: 0.5
  repa_encoder: dinov2-base
sampler:
  solver: multistep
  steps: 32
optim:
  name: muon
  lr: 3e-4
  warmup_kimg: 256
  clip_norm: 1
ema:
  decay: 0.9999
train:
  batch_size: 256
  micro_batch: 32
  steps: 400000
log:
  preview_every: 5000
