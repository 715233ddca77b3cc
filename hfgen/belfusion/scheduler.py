"""BeLFusion's noise schedule, on Diffusers' scheduler."""

import math
from itertools import pairwise

from diffusers import DDIMScheduler


def sqrt_scheduler(timesteps: int) -> DDIMScheduler:
    """ᾱ(u) = 1 − √(u + 0.0001), for a network that predicts clean samples in [−1, 1]."""
    levels = [max(0.0, 1 - math.sqrt(step / timesteps + 1e-4)) for step in range(timesteps + 1)]
    return DDIMScheduler(
        num_train_timesteps=timesteps,
        trained_betas=[min(1 - after / before, 0.999) for before, after in pairwise(levels)],
        prediction_type="sample",
        clip_sample=True,
        set_alpha_to_one=True,
        timestep_spacing="trailing",  # so that a single step starts from pure noise
    )
