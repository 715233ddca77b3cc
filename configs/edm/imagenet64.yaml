# Class-conditional ImageNet at 64×64 with ADM (Karras et al. 2022): 295,899,267 parameters.
# The dataset is gated: accept its terms on the Hub and log in, or give your own copy as data.source.
data:
  source: ILSVRC/imagenet-1k
  download: auto  # about 150 GB, downloaded once if HF_HOME has 300 GB free; with true, 170 GB
  resolution: 64
  channels: 3
  conditional: true
model:
  arch: adm
  channels: 192
  channel_mult: [1, 2, 3, 4]
  num_blocks: 3
  attn_resolutions: [32, 16, 8]
  dropout: 0.10
method:
  augment: 0
sampler:
  steps: 256
  s_churn: 40
  s_min: 0.05
  s_max: 50
  s_noise: 1.003
optim:
  lr: 1e-4
  warmup_kimg: 10000
ema:
  halflife_kimg: 50000
train:
  batch_size: 4096
  micro_batch: 32
  kimg: 2500000
log:
  preview_every: 5000
