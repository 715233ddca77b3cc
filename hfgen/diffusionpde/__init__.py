"""DiffusionPDE: diffusion priors over physical fields, and their posteriors."""
