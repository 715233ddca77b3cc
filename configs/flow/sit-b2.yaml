# SiT-B/2 on ImageNet at 256×256, in latents (Ma et al. 2024). model.size=l and xl give SiT-L/2 and SiT-XL/2.
data:
  source: ILSVRC/imagenet-1k
  download: auto  # about 150 GB, downloaded once if HF_HOME has 300 GB free; with true, 170 GB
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
sampler:
  steps: 125
optim:
  lr: 1e-4
ema:
  decay: 0.9999
train:
  batch_size: 256
  micro_batch: 32
  steps: 400000
log:
  preview_every: 5000
