"""TBSM: Sun et al. 2026, "Three-Body Scattering for Generative Modeling", arXiv 2607.18198."""

from hfgen.methods.tbsm.method import TBSM

__all__ = ["TBSM"]
