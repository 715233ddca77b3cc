"""Flow matching on the straight path, as in SiT (Ma et al. 2024, arXiv 2401.08740) and JiT (Li and He 2025)."""

from hfgen.methods.flow.method import Flow

__all__ = ["Flow"]
