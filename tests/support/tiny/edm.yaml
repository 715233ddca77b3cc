data: {source: "builtin:fashion", resolution: 8}
model: {channels: 8, channel_mult: [1, 2], num_blocks: 1, dropout: 0}
optim: {warmup: 0, eps: 1e-3}
sampler: {steps: 2}
