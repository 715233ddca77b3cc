# A small class-conditional model on the bundled Fashion-MNIST images: offline, a few minutes on two CPU cores.
data:
  source: builtin:fashion
model:
  arch: adm
  channels: 16
  channel_mult: [1, 2, 2]
  num_blocks: 0
  attn_resolutions: []
  embed_mult: 8
  dropout: 0
method:
  augment: 0
  sigma_data: 1  # white clothes on black lie further from grey than photographs do
  p_mean: -0.1  # a short run gains most at the noise levels that decide an image's outline
  label_dropout: 0.1
optim:
  lr: 3e-3
  betas: [0.9, 0.99]
  warmup: 0.03
  schedule: cosine
train:
  batch_size: 16
  minutes: 4
log:
  every: 200
  preview_every: 1000
