data: {source: "builtin:fashion", resolution: 8}
model: {arch: jit, width: 16, depth: 2, heads: 2, patch_size: 4, bottleneck: 8, class_tokens: 2, class_tokens_after: 1}
optim: {lr: 1e-3, eps: 1e-3}
ema: {decay: 0.5}
sampler: {steps: 2}
