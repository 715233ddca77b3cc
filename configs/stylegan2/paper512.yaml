# The ADA paper's recipe for 512 px. Give data.source.
model:
  channel_base: 32768
discriminator:
  mbstd_group: 8
method:
  gamma: 0.5
optim:
  lr: 0.0025
ema:
  halflife_kimg: 20
  rampup: null
train:
  kimg: 25000
  batch_size: 64
  micro_batch: 8
