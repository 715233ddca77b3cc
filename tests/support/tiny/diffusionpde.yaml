data: {source: "builtin:darcy", resolution: 8, subset: 64}
model: {channels: 8, channel_mult: [1, 2], num_blocks: 1, dropout: 0}
method: {symmetries: all, covariance_rank: 16}
optim: {warmup: 0, eps: 1e-3}
sampler: {steps: 2}
