# A small flow on the bundled Fashion-MNIST images, and then its conversion to one step: offline, a few minutes on
# two CPU cores. With run.init_from, that model is converted, and no flow is trained.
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
flow:
  duration: 4  # times train.minutes
  optim: muon
  lr: 7e-3
  times: logit_normal
  p_mean: 0.3
  t_min: 0.2
method:
  prediction_type: sample
  time_scale: 10
  spaces: [random-convnet]
  repulsion: 0.95
  tracking: 0  # a tracker needs more steps than these to be of use
tracker:
  width: 64
  depth: 1
  heads: 2
optim:
  lr: 3e-4
  betas: [0.9, 0.99]
  warmup: 0.03
  schedule: cosine
ema:
  halflife_kimg: 500
train:
  batch_size: 16
  minutes: 0.7
log:
  every: 200
  preview_every: 1000
