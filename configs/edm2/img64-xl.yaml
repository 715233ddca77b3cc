# EDM2-XL on ImageNet at 64×64 (Karras et al. 2024): 1,119,276,837 parameters.
data:
  source: ILSVRC/imagenet-1k
  download: auto  # about 150 GB, downloaded once if HF_HOME has 300 GB free; with true, 170 GB
  channels: 3
  conditional: true
  resolution: 64
model:
  channels: 384
  dropout: 0.1
method:
  p_mean: -0.8
  p_std: 1.6
optim:
  lr: 0.007
  decay_steps: 35000
ema:
  std: 0.04  # the length with the best published FID, without guidance
  snapshot_every: 4096
train:
  batch_size: 2048
  micro_batch: 32
  steps: 327680  # 640 × 2²⁰ images
