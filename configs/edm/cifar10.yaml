# Class-conditional CIFAR-10 with DDPM++ (Karras et al. 2022): 55,735,299 parameters.
# model.arch=ncsnpp gives the paper's other network, and data.conditional=false its unconditional models.
data:
  source: uoft-cs/cifar10
  resolution: 32
  channels: 3
  conditional: true
model:
  arch: ddpmpp
  channels: 128
  channel_mult: [2, 2, 2]
  num_blocks: 4
  attn_resolutions: [16]
  dropout: 0.13
method:
  augment: 0.12
optim:
  lr: 1e-3
  warmup_kimg: 10000
ema:
  halflife_kimg: 500
train:
  batch_size: 512
  micro_batch: 128
  kimg: 200000
