"""The generator of StyleNeRF (Gu et al. 2022, arXiv 2110.08985)."""
