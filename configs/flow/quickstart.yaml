# A small class-conditional flow on the bundled Fashion-MNIST images: offline, a few minutes on two CPU cores.
data:
  source: builtin:fashion
model:
  arch: adm
  channels: 16
  channel_mult: [1, 2, 2]
  num_blocks: 0
  attn_resolutions: []
  embed_mult: 8
  size: xs  # this and the next serve model.arch=dit, ucgm or jit
  patch_size: 4
method:
  prediction_type: sample
  time_scale: 10
  times: logit_normal
  p_mean: 0.3  # a short run gains most at the times that decide an image's outline
  t_min: 0.2
sampler:
  steps: 8
optim:
  lr: 5e-3
  betas: [0.9, 0.99]
  warmup: 0.03
  schedule: cosine
ema:
  halflife_kimg: 500
train:
  batch_size: 16
  minutes: 3.5
log:
  every: 200
  preview_every: 1000
