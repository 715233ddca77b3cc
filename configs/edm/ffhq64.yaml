# Unconditional FFHQ at 64×64 with DDPM++ (Karras et al. 2022): 61,805,571 parameters.
# Add data.source=<your copy of FFHQ>. model.arch=ncsnpp gives the paper's other network.
data:
  resolution: 64
  channels: 3
  conditional: false
model:
  arch: ddpmpp
  channels: 128
  channel_mult: [1, 2, 2, 2]
  num_blocks: 4
  attn_resolutions: [16]
  dropout: 0.05
method:
  augment: 0.15
sampler:
  steps: 40
optim:
  lr: 2e-4
  warmup_kimg: 10000
ema:
  halflife_kimg: 500
train:
  batch_size: 256
  micro_batch: 64
  kimg: 200000
