"""StyleNeRF: Gu et al. 2022, "A Style-based 3D-Aware Generator", arXiv 2110.08985."""

from hfgen.methods.stylenerf.method import StyleNeRF

__all__ = ["StyleNeRF"]
