"""StyleGAN2-ADA: Karras et al. 2020, "Training Generative Adversarial Networks with Limited Data", arXiv 2006.06676."""

from hfgen.methods.stylegan2.method import StyleGAN2

__all__ = ["StyleGAN2"]
