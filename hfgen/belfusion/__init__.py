"""BeLFusion: Barquero et al. 2023, "Latent Diffusion for Behavior-Driven Human Motion Prediction", arXiv 2211.14304."""
