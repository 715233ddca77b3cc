# PosteriorBench's LTMI task: two layers of extinction and their image u on 64×64.
data:
  source: hf://datasets/anonymousmay/PosteriorBench/PDEFieldDataset_hf/LTMI_Multimode
  log_fields: []
  node_fields: []
model:
  arch: ddpmpp
  channels: 128
  channel_mult: [2, 2, 2]
  num_blocks: 4
  attn_resolutions: [16]
  dropout: 0.13
method:
  p_mean: -1.2
  p_std: 1.2
optim:
  lr: 1e-3
  warmup_kimg: 10000
ema:
  halflife_kimg: 50
train:
  batch_size: 32
  micro_batch: 8
  kimg: 15000
  precision: fp32
