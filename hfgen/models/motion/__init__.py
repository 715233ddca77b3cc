"""BeLFusion's three networks. Poses reach them flattened joint by joint, as [N, frames, 3·joints]."""

from hfgen.models.motion.behaviour import BehaviourModel
from hfgen.models.motion.denoiser import BehaviourDenoiser
from hfgen.models.motion.observation import ObservationEncoder

__all__ = ["BehaviourDenoiser", "BehaviourModel", "ObservationEncoder"]
