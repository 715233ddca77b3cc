# The paper's recipe for cars, which are seen from all sides. Give data.source.
data:
  resolution: 256
  mirror: true
  conditional: false
model:
  coarse_samples: 16
  fine_samples: 16
  upsampler: pixelshuffle
camera:
  distribution: uniform
  yaw: [-3.14159, 3.14159]
  fov: 16
  extent: 0.2
discriminator:
  mbstd_group: 8
method:
  augment: 0
  gamma: 0.5
  nerf_path_weight: 0
ema:
  rampup: null
train:
  kimg: 25000
  batch_size: 64
  micro_batch: 8
