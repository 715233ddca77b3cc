# One-step JiT-B/16 on ImageNet at 256×256 (Sun et al. 2026).
# Give run.init_from, a model trained with flow's jit-b16.
data:
  source: ILSVRC/imagenet-1k
  download: auto  # about 150 GB, downloaded once if HF_HOME has 300 GB free; with true, 170 GB
  channels: 3
  conditional: true
  resolution: 256
  mirror: true
model:
  arch: jit
  size: b
  patch_size: 16
method:
  repulsion: 0.9
  tracking: 0.9
  t_sampling: [1]
  spaces: [resnet-18, mae-base, siglip2-base]
tracker:
  lr: 1e-3
optim:
  lr: 1e-5
  weight_decay: 0.01
ema:
  decay: 0.999
train:
  batch_size: 256
  micro_batch: 32
  steps: 200000
log:
  preview_every: 2500
