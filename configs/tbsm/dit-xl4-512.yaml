# One-step DiT-XL/4 on ImageNet at 512×512, in latents (Sun et al. 2026): the first half of its training.
# The second is the same config with method.t_sampling=1 and this run as run.init_from.
# Give run.init_from, a model trained with flow's dit-xl4-512.
data:
  source: ILSVRC/imagenet-1k
  download: auto  # about 150 GB, downloaded once if HF_HOME has 300 GB free; with true, 170 GB
  channels: 3
  conditional: true
  resolution: 512
  mirror: true
  vae: stabilityai/sd-vae-ft-ema  # the latents' scale comes with run.init_from
model:
  arch: ucgm
  size: xl
  patch_size: 4
method:
  repulsion: 0.9
  tracking: 0.9
  t_sampling: [0.5, 1]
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
  micro_batch: 8
  steps: 12500
log:
  preview_every: 2500
