# JiT-B/16 on ImageNet at 256×256, in pixels (Li and He 2025). model.size=l and h give JiT-L/16 and JiT-H/16.
# At 512×512, set data.resolution=512 model.patch_size=32 method.noise_scale=2.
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
  prediction_type: sample
  data_time: 1
  times: logit_normal
  p_mean: 0.8  # −0.8 in JiT's own time, which runs the other way
  p_std: 0.8
sampler:
  steps: 50
  guidance_scale: 3
  guidance_interval: [0, 0.9]
optim:
  lr: 2e-4
  betas: [0.9, 0.95]
  warmup_kimg: 6406  # five passes over the images
ema:
  decay: 0.9999
train:
  batch_size: 1024
  micro_batch: 128
  kimg: 768700  # 600 passes
log:
  preview_every: 5000
