# The ADA paper's rule: sizes, rate, R1 weight and averaging follow the resolution and the GPUs. Give data.source.
run:
  size_for: gpu
