# The paper's recipe for AMASS, as SMPL+H joint positions in <source>/<sub-dataset>/<subject>/<clip>.npz.
# Add data.source=<that folder>. If your sub-datasets have other names, set data.subjects too.
run:
  seed: 6
data:
  skeleton: smpl
  unit: m
  up_axis: z
  subjects: [ACCAD, BMLhandball, BMLmovi, BMLrub, CMU, EKUT, EyesJapanDataset, KIT, PosePrior, TCDHands, TotalCapture,
    HumanEva, HDM05, SFU, MoSh]
  fps: 60
  observed_frames: 30
  future_frames: 120
  multimodal_threshold: 0.4
behaviour:
  epochs: 500
  lr: 1e-3
  decay_epochs: 50
  adversary_weight: 0
refinement:
  epochs: 500
  lr: 3.487e-4  # where the first stage ends: 1e-3 × 0.9^10
  decay_epochs: 25
observation:
  epochs: 500
  epoch_samples: 5000
  lr: 1e-3
  decay_epochs: 50
  decay_factor: 0.8
  accumulate: false
method:
  guesses: 50
  motion_weight: 1
optim:
  lr: 5e-4
ema:
  decay: 0.999
  start: 1000
  every: 10
train:
  batch_size: 64
  epochs: 1262
  epoch_samples: 10000
eval:
  first_frame: 150
  stride: 120
  rigid: false  # the paper scores the networks' own output
