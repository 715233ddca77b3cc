# The paper's recipe for Human3.6M, which needs registration. Trains on S1, S5, S6, S7 and S8.
# Add data.source=<your data_3d_h36m.npz>.
run:
  seed: 6
data:
  fps: 50
  observed_frames: 25
  future_frames: 100
  multimodal_threshold: 0.5
behaviour:
  epochs: 500
  epoch_samples: 5000
  lr: 5e-3
  decay_epochs: 50
  adversary_weight: 0.05
  adversary_lr: 5e-4
refinement:
  epochs: 500
  epoch_samples: 5000
  lr: 1.743e-3  # where the first stage ends: 5e-3 × 0.9^10
  decay_epochs: 25
observation:
  epochs: 500
  epoch_samples: 5000
  lr: 1e-3
  decay_epochs: 500
  decay_factor: 0.8
  accumulate: true
method:
  guesses: 50
  motion_weight: 5
optim:
  lr: 5e-4
ema:
  decay: 0.999
  start: 1000
  every: 10
train:
  batch_size: 64
  epochs: 217
  epoch_samples: 10000
eval:
  stride: 25
  rigid: false  # the paper scores the networks' own output
