# The quickstart for longer, and with finer rays: about twelve minutes on a CPU.
data:
  source: builtin:objects
  resolution: 32
camera:  # the range of the data's cameras; which image has which is not known
  distribution: uniform
  yaw: [-0.9, 0.9]
  pitch: [-0.3, 0.3]
model:
  z_dim: 16
  w_dim: 32
  mapping_layers: 2
  mapping_rate: 0.1
  render_size: 16
  frequencies: 8
  field_width: 32
  field_layers: 3
  field_features: 16
  coarse_samples: 8
  fine_samples: 8
  density_scale: 50
  background_dim: 1
  background_width: 8
  background_layers: 1
  background_samples: 2
  channel_base: 512
  channel_max: 32
  clamp: null
discriminator:
  channel_base: 256
method:
  augment: 0
  gamma: 1
  r1_every: 8
  pl_weight: 0
  style_mixing: 0
  growth: [0.35, 0.55]
  nerf_path_side: 8
optim:
  lr: 0.01
  schedule: cosine
train:
  batch_size: 8
  steps: 3000
log:
  every: 200
  preview_every: 1000
