data: {source: "builtin:fashion", resolution: 8}
model: {z_dim: 8, w_dim: 8, mapping_layers: 2, channel_max: 8}
discriminator: {mbstd_group: 2, mapping_layers: 1}
method: {r1_every: 3, pl_every: 2, gamma: 1, transforms: bgcfnc, ada_target: 0, ada_kimg: 0.1}
optim: {eps: 1e-2}
