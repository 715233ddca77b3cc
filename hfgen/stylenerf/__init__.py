"""StyleNeRF: Gu et al. 2022, a style-based generator that is aware of 3-D, arXiv 2110.08985."""
