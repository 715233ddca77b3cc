# A small class-conditional flow on the bundled Fashion-MNIST images: offline, two minutes on a CPU.
data:
  source: builtin:fashion
model:
  arch: adm
  channels: 16
  channel_mult: [1, 1, 2]
  num_blocks: 0
  attn_resolutions: []
  size: xs  # this and the next serve model.arch=dit, ucgm or jit
  patch_size: 4
method:
  prediction_type: sample
  time_scale: 10
  times: logit_normal
  p_mean: 0.3  # a short run gains most at the times that decide an image's outline
  t_min: 0.2
sampler:
  solver: multistep
  steps: 10
optim:
  name: muon
  lr: 7e-3
  momentum: 0.8
  betas: [0.8, 0.95]
  warmup: 0.03
  schedule: linear
ema:
  halflife_kimg: 500
train:
  batch_size: 16
  minutes: 2
log:
  every: 200
  preview_every: 1000
