# A small joint prior over permeability and pressure, on Darcy flows that it solves itself: a few minutes on two cores.
data:
  source: builtin:darcy
  resolution: 32
model:
  arch: adm
  channels: 16
  channel_mult: [1, 2, 2]
  num_blocks: 1
  attn_resolutions: []
  embed_mult: 8
  dropout: 0
optim:
  name: muon
  lr: 3e-3
  betas: [0.9, 0.99]
  warmup: 0.03
  schedule: cosine
train:
  batch_size: 8
  minutes: 3.5
log:
  every: 200
  preview_every: 1000
