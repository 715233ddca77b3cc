data: {source: "builtin:fashion", resolution: 8}
model: {channels: 8, channel_mult: [1, 2], num_blocks: 1, head_channels: 8, logvar_channels: 8}
optim: {warmup: 0, eps: 1e-2}
ema: {snapshot_every: 2}
sampler: {steps: 2}
