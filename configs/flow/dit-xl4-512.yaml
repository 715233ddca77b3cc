# UCGM's DiT-XL/4 on ImageNet at 512×512, in latents, under SiT's recipe: a start for tbsm's dit-xl4-512.
data:
  source: ILSVRC/imagenet-1k
  download: auto  # about 150 GB, downloaded once if HF_HOME has 300 GB free; with true, 170 GB
  channels: 3
  conditional: true
  resolution: 512
  mirror: true
  vae: stabilityai/sd-vae-ft-ema
  latent_mean: [0, 0, 0, 0]
  latent_std: [2.745, 2.745, 2.745, 2.745]  # the model then sees the usual 0.18215·z
model:
  arch: ucgm
  size: xl
  patch_size: 4
method:
  prediction_type: velocity
  data_time: 0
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
