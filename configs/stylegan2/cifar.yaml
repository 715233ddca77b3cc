# The ADA paper's recipe for CIFAR-10. Give data.source.
model:
  channel_base: 32768
  mapping_layers: 2
discriminator:
  mbstd_group: 32
  arch: orig
method:
  gamma: 0.01
  pl_weight: 0
  style_mixing: 0
optim:
  lr: 0.0025
ema:
  halflife_kimg: 500
  rampup: 0.05
train:
  kimg: 100000
  batch_size: 64
  micro_batch: 32
