"""A posterior with a closed form: the source f of −Δu = f on 16×16 interior nodes, from 24 noisy values of u.

The `gaussian` prior is joint in f and u, with f ~ GRF(2, 3). The `mixture` is a prior on f alone, with α one of 1.5,
2.25 and 3, and the solver is part of the observation. `decoupled` is the Gaussian problem in that second form.
"""

from functools import cache
from pathlib import Path

import numpy as np
import torch
from scipy import fft

from hfgen.diffusion.networks.unet import EDMUNet
from hfgen.diffusion.schedulers import EDMScheduler
from hfgen.diffusionpde.covariance import FieldCovariance
from hfgen.diffusionpde.physics import cosine_amplitudes, solve_helmholtz
from hfgen.diffusionpde.pipeline import DiffusionPDEPipeline
from hfgen.diffusionpde.posterior.observations import Observation
from hfgen.pipelines.image import names_by_id

FOLDER = Path(__file__).parents[1] / "reference" / "pde"
ANSWERS = dict(np.load(FOLDER / "linear_gaussian.npz"))
UNIT_FIELDS = np.eye(256).reshape(256, 16, 16)
GREEN = np.stack([-solve_helmholtz(np.pad(f, 1), k=0)[1:-1, 1:-1].ravel() for f in UNIT_FIELDS])
"""u = f·GREEN, for flat fields."""


def answer(prior, name):
    return ANSWERS[f"{prior.replace('decoupled', 'gaussian')}_{name}"]


def stds(prior):
    return [answer(prior, f"std_{field}").item() for field in ("fu" if prior == "gaussian" else "f")]


@cache
def roots(prior):
    """For each component, the R with which white·R is a flat, normalised sample."""
    alphas = [1.5, 2.25, 3] if prior == "mixture" else [2]
    sources = [fft.idctn(UNIT_FIELDS * cosine_amplitudes((16, 16), a), axes=(1, 2), norm="ortho") for a in alphas]
    sources = np.reshape(sources, (-1, 256, 256))
    parts = [0.5 / std * field for std, field in zip(stds(prior), (sources, sources @ GREEN), strict=False)]
    return torch.tensor(np.concatenate(parts, axis=2))


def draw(prior, count, seed=0):
    """Normalised samples [N, C, 16, 16]."""
    white = torch.randn(count, 256, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    components = white @ roots(prior)
    return components[torch.arange(count) % len(components), torch.arange(count)].float().reshape(count, -1, 16, 16)


class ExactPipeline(DiffusionPDEPipeline):
    """The prior's own denoiser takes the network's place. It counts its calls, and the backward passes through it."""

    calls = passes = 0

    def denoise(self, x, sigma):
        coefficients, variances = x.flatten(1) @ self.directions, self.spectra[:, None] + sigma**2
        evidence = -(coefficients.double() ** 2 / variances + variances.log()).sum(2) / 2
        gains = evidence.softmax(0).T.float() @ (self.spectra / (self.spectra + sigma**2)).float()
        denoised = (coefficients * gains @ self.directions.T).reshape(x.shape)
        self.calls += 1
        if denoised.requires_grad:
            denoised.register_hook(lambda _: setattr(self, "passes", self.passes + 1))
        return denoised


@cache
def measured_covariance(prior, rank):
    """On 4,096 samples, as a run's is."""
    samples = draw(prior, 4096)
    covariance = FieldCovariance(samples.shape[1:], rank or samples[0].numel())
    covariance.fit(samples)
    return covariance


def exact_pipeline(prior, rank=None):
    unused, fields = EDMUNet(channels=4, channel_mult=[1], num_blocks=0), names_by_id("fu"[: len(stds(prior))])
    pipe = ExactPipeline(unused, EDMScheduler(), measured_covariance(prior, rank), fields, field_std=stds(prior))
    pipe.spectra = roots(prior).square().sum(2)  # the mixture's components share their eigenvectors
    pipe.directions = torch.nn.functional.normalize(roots(prior)[0], dim=1).T.float()
    if prior == "gaussian":
        _, lengths, directions = torch.linalg.svd(roots(prior)[0], full_matrices=False)
        pipe.spectra, pipe.directions = lengths[None] ** 2, directions.T.float()
    pipe.set_progress_bar_config(disable=True)
    return pipe


def observation(prior, case):
    sensors, values, noise = answer(prior, "sensors")[case], answer(prior, "y")[case], answer(prior, "sigma_y")
    if prior == "gaussian":
        return Observation.points("u", *divmod(sensors, 16), values, noise)
    solver = torch.tensor(GREEN[:, sensors]).float()
    return Observation(lambda fields: fields["f"].flatten(1) @ solver, values, noise)


def errors(pipe, prior, case, count, **options):
    """The relative errors of the mean and of the standard deviation of f."""
    generator = torch.Generator().manual_seed(case)
    result = pipe(observation(prior, case), count, generator=generator, micro_batch=count, **options)
    pairs = [(result[name][0], answer(prior, f"posterior_{name}")[case]) for name in ("mean", "std")]
    return np.array([np.linalg.norm(ours - exact) / np.linalg.norm(exact) for ours, exact in pairs])
