# The paper's recipe for aligned faces, and for AFHQ, at 256 px. Give data.source.
data:
  resolution: 256
  mirror: true
  conditional: false
discriminator:
  mbstd_group: 8
method:
  augment: 0
  gamma: 0.5
ema:
  rampup: null
train:
  kimg: 25000
  batch_size: 64
  micro_batch: 8
