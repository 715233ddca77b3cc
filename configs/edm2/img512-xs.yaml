# EDM2-XS on ImageNet at 512×512, in latents (Karras et al. 2024): 124,713,253 parameters.
data:
  source: ILSVRC/imagenet-1k
  download: auto  # about 150 GB, downloaded once if HF_HOME has 300 GB free; with true, 170 GB
  channels: 3
  conditional: true
  resolution: 512
  vae: stabilityai/sd-vae-ft-mse
  vae_unit_range: true
  latent_mean: [5.81, 3.25, 0.12, -2.15]
  latent_std: [4.17, 4.62, 3.71, 3.28]
model:
  channels: 128
  dropout: 0
method:
  p_mean: -0.4
  p_std: 1.0
optim:
  lr: 0.012
  decay_steps: 70000
ema:
  std: 0.135  # the length with the best published FID, without guidance
  snapshot_every: 4096
train:
  batch_size: 2048
  micro_batch: 32
  steps: 1048576  # 2048 × 2²⁰ images
