data: {source: "builtin:fashion", resolution: 8}
model: {arch: ucgm, width: 16, depth: 1, heads: 2, patch_size: 4}
method: {spaces: [pixels, random-convnet], space_weights: [1, 2], t_sampling: [0.5, 1], statistics_decay: 0.5}
tracker: {width: 8, depth: 1, heads: 2, max_tokens: 16}
optim: {lr: 1e-3, eps: 1e-3}
ema: {decay: 0.5}
