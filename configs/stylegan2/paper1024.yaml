# The ADA paper's recipe for 1024 px. Give data.source.
model:
  channel_base: 32768
discriminator:
  mbstd_group: 4
method:
  gamma: 2
optim:
  lr: 0.002
ema:
  halflife_kimg: 10
  rampup: null
train:
  kimg: 25000
  batch_size: 32
  micro_batch: 4
