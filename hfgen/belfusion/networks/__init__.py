"""BeLFusion's three networks. Poses reach them flattened joint by joint, as [N, frames, 3·joints]."""

from hfgen.belfusion.networks.behaviour import BehaviourModel
from hfgen.belfusion.networks.denoiser import BehaviourDenoiser
from hfgen.belfusion.networks.observation import ObservationEncoder

__all__ = ["BehaviourDenoiser", "BehaviourModel", "ObservationEncoder"]
