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
  sigma_data: 0.68  # measured
  p_mean: 0.39  # a short run gains most at the noise levels that decide an image's outline
  p_mean_fall: 0.375
  label_dropout: 0.1
sampler:
  solver: multistep
  steps: 10
  sigma_min: 0.05
  sigma_max: 40
optim:
  name: muon
  lr: 0.08
  momentum: 0.8
  betas: [0.8, 0.95]
  warmup: 0.03
  schedule: linear
train:
  batch_size: 16
  minutes: 3.5
log:
  every: 200
  preview_every: 1000
