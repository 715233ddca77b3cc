# A small class-conditional model on the bundled Fashion-MNIST pictures: offline, a few minutes on two CPU cores.
data:
  source: builtin:fashion
model:
  channels: 16
  channel_mult: [1, 2, 2]
  num_blocks: 1
  attn_resolutions: []
  dropout: 0
method:
  augment: 0
  p_mean: -0.4
  label_dropout: 0.1
optim:
  lr: 6e-3
  betas: [0.9, 0.99]
  warmup: 0.03
  schedule: cosine
train:
  batch_size: 32
  minutes: 3.5
log:
  every: 100
  preview_every: 500
