"""What the pipelines of StyleGAN2 and StyleNeRF are made of."""
