# A small class-conditional model on the bundled Fashion-MNIST images: offline, a few minutes on two CPU cores.
data:
  source: builtin:fashion
model:
  channels: 16
  channel_mult: [1, 2, 2]
  num_blocks: 1
  attn_resolutions: []
  embed_mult: 8
method:
  p_mean: -0.1  # a short run gains most at the noise levels that decide an image's outline
  p_std: 1.2
  label_dropout: 0.1
optim:
  lr: 0.04
  warmup: 0.03
  schedule: cosine
train:
  batch_size: 16
  minutes: 3.5
log:
  every: 200
  preview_every: 1000
