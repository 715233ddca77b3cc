# A small class-conditional model on the bundled Fashion-MNIST images: offline, two minutes on a CPU.
data:
  source: builtin:fashion
model:
  arch: adm
  channels: 16
  channel_mult: [1, 1, 2]
  num_blocks: 0
  attn_resolutions: []
  norm_groups: 4
  dropout: 0
method:
  precond: sample  # a small network predicts the clean image better than what a skip connection leaves of it
  augment: 0
  sigma_data: 0.68  # measured
  p_mean: 0.39  # a short run gains most at the noise levels that decide an image's outline
  p_mean_fall: 0.375
  p_std: 1
  label_dropout: 0.1
sampler:
  solver: multistep
  steps: 10
  sigma_min: 0.05
  sigma_max: 40
optim:
  name: muon
  lr: 7e-3
  momentum: 0.8
  betas: [0.8, 0.95]
  warmup: 0.03
  schedule: linear
train:
  batch_size: 16
  minutes: 2
log:
  every: 200
  preview_every: 1000
