# A small class-conditional GAN on the bundled Fashion-MNIST images: offline, a few minutes on two CPU cores.
data:
  source: builtin:fashion
  resolution: 32
model:
  z_dim: 64
  w_dim: 64
  mapping_layers: 2
  mapping_rate: 0.1
  channel_base: 256
  channel_max: 48
  clamp: null
discriminator:
  mapping_layers: 0
method:
  augment: 0  # a run this short does not overfit
  gamma: 0.05
  pl_weight: 0
  style_mixing: 0
optim:
  lr: 0.015
  schedule: cosine
train:
  batch_size: 16
  minutes: 3.5
log:
  every: 200
  preview_every: 1000
