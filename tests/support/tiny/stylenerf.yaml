# It grows from 8 to 16 px between its second step and its fifth.
data: {source: "builtin:objects", resolution: 16, subset: 16}
model:
  {z_dim: 4, w_dim: 4, mapping_layers: 1, render_size: 8, frequencies: 3, field_width: 8, field_layers: 2, field_features: 4,
   coarse_samples: 4, fine_samples: 0, density_scale: 20, background_dim: 2, background_width: 4, background_layers: 1,
   background_samples: 2, channel_max: 8, use_noise: true}
discriminator: {mbstd_group: 2, channel_max: 4, mapping_layers: 1}
method: {growth: [0.3, 0.7], r1_every: 3, pl_every: 3, gamma: 1, transforms: color, nerf_path_side: 4}
optim: {eps: 1e-2}
