data:
  source: builtin:walkers
  subjects: [1, 2]
  observed_frames: 4
  future_frames: 6
  stride: 10
model:
  latent_size: 8
  hidden_size: 8
  observation_size: 8
  arch: mlp
  channels: 16
refinement:
  steps: 2
method:
  guesses: 3
optim:
  eps: 1e-2
