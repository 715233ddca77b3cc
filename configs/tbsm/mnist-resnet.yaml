# MNIST from scratch, in the features of a ResNet-18 (Sun et al. 2026).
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
  spaces: [resnet-18]
  repulsion: 0.9
  tracking: 0.9
optim:
  lr: 1e-5
ema:
  halflife_kimg: 0
train:
  batch_size: 128
  micro_batch: 128
  steps: 10000
