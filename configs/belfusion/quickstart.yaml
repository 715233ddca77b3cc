# A small model of the built-in walkers: offline, a minute for each of the three main stages on two CPU cores.
data:
  source: builtin:walkers
  swap_sides: true
model:
  latent_size: 24
  hidden_size: 96
  observation_size: 32
  align_heading: true
  arch: mlp
behaviour:
  lr: 1e-2
  kl_weight: 0.02
  adversary_weight: 0
observation:
  lr: 3e-3
  accumulate: false
method:
  guesses: 16
  motion_weight: 0
optim:
  lr: 2e-3
  betas: [0.9, 0.99]
  amsgrad: false
  warmup: 0.03
  schedule: cosine
  clip_norm: 100
train:
  batch_size: 32
  minutes: 1
log:
  every: 500
  preview_every: 2000
