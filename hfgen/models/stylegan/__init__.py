"""The networks of StyleGAN2 (Karras et al. 2020, arXiv 1912.04958 and 2006.06676)."""
