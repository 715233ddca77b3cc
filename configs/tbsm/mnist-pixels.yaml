# MNIST from scratch, in pixels (Sun et al. 2026), but without their rms, which makes grey images binary.
# Any small images serve as data.source, such as zalando-datasets/fashion_mnist or uoft-cs/cifar10.
data:
  source: ylecun/mnist
  resolution: 32
  channels: 3
model:
  arch: adm
  channels: 64
  channel_mult: [1, 2, 4]
  num_blocks: 1
  attn_resolutions: []
method:
  prediction_type: sample
  spaces: [pixels]
  repulsion: 1
  tracking: 0
  t_sampling: []
optim:
  lr: 1e-5
ema:
  halflife_kimg: 0
train:
  batch_size: 128
  micro_batch: 128
  steps: 10000
