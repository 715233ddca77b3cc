"""StyleGAN2-ADA: Karras et al. 2020, "Training Generative Adversarial Networks with Limited Data", arXiv 2006.06676."""
