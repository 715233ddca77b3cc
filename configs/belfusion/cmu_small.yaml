# The CMU sample on two CPU cores: hfgen train belfusion --config cmu_small data.source=cmu_mocap_30fps.npz
data:
  swap_sides: true
model:
  latent_size: 24
  hidden_size: 96
  observation_size: 32
  align_heading: true
  arch: mlp
behaviour:
  steps: 6000
  lr: 1e-2
  kl_weight: 0.02
  adversary_weight: 0
observation:
  steps: 600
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
  steps: 2500
log:
  every: 500
  preview_every: 2000
