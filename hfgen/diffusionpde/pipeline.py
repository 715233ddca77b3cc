"""A diffusion prior over physical fields, and its posterior under observations."""

import json
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import ModelMixin, SchedulerMixin
from diffusers.utils import BaseOutput
from torch import Tensor

from hfgen.data.labels import plain
from hfgen.diffusion.preconditioning import preconditioning
from hfgen.diffusion.samplers import noise_levels
from hfgen.diffusion.schedulers import EDMScheduler
from hfgen.diffusionpde.covariance import precise
from hfgen.diffusionpde.denoiser import FieldDenoiser
from hfgen.diffusionpde.geometry import Geometry
from hfgen.diffusionpde.nodes import in_logarithms
from hfgen.diffusionpde.physics import EQUATIONS
from hfgen.diffusionpde.posterior import guided, published
from hfgen.diffusionpde.posterior.observations import Boxes, Fields, Observation
from hfgen.diffusionpde.posterior.problem import Problem
from hfgen.diffusionpde.sensors.table import Noise, read_sensors
from hfgen.diffusionpde.solving import solve_to, to_xarray
from hfgen.errors import UserError, did_you_mean, listing
from hfgen.pipelines.base import Pipeline
from hfgen.pipelines.image import Generators
from hfgen.runtime.randomness import numbered_generators

SAMPLERS = {
    "covariance": ("num_inference_steps",),
    "diffusionpde": ("num_inference_steps", "guidance_scale", "pde_weight"),
    "fundps": ("num_inference_steps", "guidance_scale"),
    "daps": ("num_inference_steps", "temperature"),
    "gaussian": (),
}
"""Each with the options that it takes."""
MAX_VALUES = 2**26
"""The most values that the samples of one call may hold together."""

_PUBLISHED_STEPS = {"diffusionpde": 2000, "fundps": 500, "daps": 100}
_DIVERGED = 1000
"""A sampler has diverged if a value lies this many standard deviations from its field's mean."""


@dataclass
class FieldPipelineOutput(BaseOutput):
    """In physical units, with NaN at masked nodes."""

    samples: np.ndarray
    """[N, C, H, W]"""
    mean: np.ndarray
    std: np.ndarray
    fields: list[str]


class DiffusionPDEPipeline(Pipeline):
    """An EDM denoiser of normalised fields, z = normalization_scale·(x − field_mean) / field_std.

    If the covariance has `nodes`, those take the place of the two in that formula.

    Args:
        covariance: The `FieldCovariance` of the training data.
        id2field: The channels' names by position. Diffusers' loader would take a list of texts for a component.
        levels: For each field, its two values if it takes only two, and otherwise None.
        equation, spacing: What the fields obey, if that is known, and the distances between rows and between columns.
        precond: The preconditioning's `name` and its constants.
        geometry_config: The grid's coordinates and the fields' units, as the fields of a `Geometry`.
        gaussian_skip: Whether the network gives only the departure from the covariance's own denoiser.
    """

    def __init__(
        self,
        unet: ModelMixin,
        scheduler: SchedulerMixin,
        covariance: ModelMixin,
        id2field: dict[str, str] | None = None,
        field_mean: Sequence[float] = (0.0,),
        field_std: Sequence[float] = (1.0,),
        normalization_scale: float = 0.5,
        levels: Sequence[Sequence[float] | None] | None = None,
        equation: str | None = None,
        spacing: Sequence[float] | None = None,
        precond: dict[str, Any] | None = None,
        num_inference_steps: int | None = None,
        geometry_config: dict[str, Any] | None = None,
        gaussian_skip: bool = False,
    ) -> None:
        super().__init__()
        self.register_modules(unet=unet, scheduler=scheduler, covariance=covariance)
        fields = id2field or {"0": "u"}
        self.register_to_config(
            id2field=fields,
            field_mean=np.broadcast_to(field_mean, len(fields)).tolist(),
            field_std=np.broadcast_to(field_std, len(fields)).tolist(),
            normalization_scale=normalization_scale,
            levels=levels or [None] * len(fields),
            equation=equation,
            spacing=spacing,
            precond=precond or {"name": "edm"},
            num_inference_steps=num_inference_steps or 32,
            geometry_config=geometry_config,
            gaussian_skip=gaussian_skip,
        )

    @property
    def fields(self) -> list[str]:
        """The channels' names."""
        return [self.config.id2field[str(index)] for index in range(len(self.config.id2field))]

    @property
    def sample_shape(self) -> tuple[int, int, int]:
        channels, height, width = self.covariance.config.sample_shape
        return channels, height, width

    @property
    def frame_fields(self) -> list[str]:
        """The fields of one frame, without its number."""
        frames = self.geometry.frames or 1
        return (
            [name.removesuffix("_0") for name in self.fields[: len(self.fields) // frames]]
            if frames > 1
            else self.fields
        )

    @property
    def geometry(self) -> Geometry:
        stated = self.config.geometry_config
        return Geometry.from_config(stated) if stated else Geometry.of(self.sample_shape[1:])

    @property
    def mask(self) -> np.ndarray | None:
        """[C, H, W]: the nodes that the training data lacks, if there are any."""
        nodes = self.covariance.nodes
        return ~nodes.valid.cpu().numpy() if nodes and not nodes.valid.all() else None

    def is_logged(self, field: str) -> bool:
        return bool(self.covariance.nodes and self.covariance.nodes.logged[self.fields.index(field)])

    def field_units(self) -> dict[str, float]:
        """How much of each field, or of its logarithm, one normalised unit is."""
        nodes, config = self.covariance.nodes, self.config
        stds = map(nodes.spread, range(len(self.fields))) if nodes else config.field_std
        return {name: std / config.normalization_scale for name, std in zip(self.fields, stds, strict=True)}

    def fixed_patterns(self) -> dict[str, np.ndarray]:
        """The training mean of each field that is normalised node by node, but not in logarithms."""
        nodes = self.covariance.nodes
        means = zip(self.fields, nodes.mean.cpu(), nodes.valid.cpu(), strict=True) if nodes else ()
        return {
            name: mean.numpy()
            for name, mean, valid in means
            if len(mean[valid].unique()) > 1 and not self.is_logged(name)
        }

    def locate(self, **coordinates: Any) -> tuple[np.ndarray, np.ndarray]:
        """The rows and columns, between nodes too, of such as `lat=[40.7], lon=[-74]`."""
        geometry, given = self.geometry, {plain(name): values for name, values in coordinates.items()}
        found = [axis.locate(given[name]) for axis in geometry.axes for name in given.keys() & set(axis.names)]
        if len(found) != 2 or len(given) != 2 or any(np.isnan(positions).any() for positions in found):
            raise UserError(f"Give two coordinates that lie on the model's grid: {geometry.describe()}.")
        return found[0], found[1]

    def read_sensors(self, path: str | Path, noise: Noise = None, time: str | None = None) -> list[Observation]:
        """The observations in a table, as `hfgen solve` reads it."""
        observations, notes = read_sensors(Path(path).expanduser(), self, noise, time)
        print(*notes, sep="\n", file=sys.stderr)
        return observations

    def to_xarray(self, posterior: "FieldPipelineOutput") -> Any:
        """An `xarray.Dataset` with coordinates and units: `<field>_mean`, `<field>_std`, and `<field>` by sample."""
        return to_xarray(self, posterior)

    def networks(self) -> torch.nn.ModuleDict:
        """Without the covariance, which belongs to the data and is measured anew for other data."""
        return torch.nn.ModuleDict({"unet": self.unet})

    def usage(self) -> str:
        field, (_, height, width) = json.dumps(self.fields[-1]), self.sample_shape
        value, noise = self.config.field_mean[-1], self.config.field_std[-1] / 20
        row, col = height // 2, width // 2
        if (nodes := self.covariance.nodes) and not nodes.mean.is_meta:
            valid = nodes.valid[-1].nonzero().tolist()
            row, col = (row, col) if nodes.valid[-1, row, col] else valid[len(valid) // 2]
            value = nodes.restore(nodes.mean.new_zeros(1, *self.sample_shape))[-1][0, row, col].item()
        return (
            "from hfgen import Observation\n\n"
            f"sensor = Observation.points({field}, [{row}], [{col}], [{value:.3g}], noise={noise:.2g})\n"
            "posterior = pipe(sensor, batch_size=16)  # .samples, .mean and .std, in physical units"
        )

    def save_samples(
        self, out: Path, count: int, seed: int, batch_size: int | None, overwrite: bool = False, **sampling: Any
    ) -> None:
        for name in sampling.keys() - {"num_inference_steps"}:
            raise UserError(f"A prior over fields takes no {name}. To guide it by sensors, use `hfgen solve`.")
        out = out if out.suffix else out / "fields.npz"
        solve_to(out, self, None, None, count, seed, overwrite, micro_batch=batch_size, **sampling)

    def denoise(self, x: Tensor, sigma: Tensor | float) -> Tensor:
        """D(x; σ) in normalised units. Gradients flow through it."""
        precond = preconditioning(**self.config.precond)
        return FieldDenoiser(self.unet, precond, self.covariance, self.config.gaussian_skip)(x, sigma)

    def to_fields(self, z: Tensor, keep_logs: bool = False) -> Fields:
        """Normalised samples [N, C, H, W] as physical fields by name, with 0 at masked nodes."""
        config = self.config
        if nodes := self.covariance.nodes:
            return dict(zip(self.fields, nodes.restore(z / config.normalization_scale, keep_logs), strict=True))
        parts = zip(self.fields, z.unbind(1), config.field_mean, config.field_std, strict=True)
        return {name: mean + std / config.normalization_scale * channel for name, channel, mean, std in parts}

    def bound(self, observation: Observation) -> Observation:
        """On this model's grid and mask. Point sensors of a logged field read its logarithm, and so stay linear."""
        boxes, nodes = observation.operator, self.covariance.nodes
        if not isinstance(boxes, Boxes) or boxes.field not in self.fields:
            return observation
        index, mask, is_logged = self.fields.index(boxes.field), self.mask, self.is_logged(boxes.field)
        boxes = boxes.on(None if mask is None else mask[index], self.geometry.wraps, is_logged and boxes.are_points)
        if not boxes.of_logs or len(observation.values) != len(boxes.boxes):
            return replace(observation, operator=boxes.__call__ if is_logged else boxes)
        prior = boxes({boxes.field: precise(torch.stack([nodes.mean[index], nodes.std[index]]))}).cpu().numpy()
        values = observation.values.numpy() + nodes.shift[index].item()
        return Observation(boxes, *in_logarithms(values, observation.noise.numpy(), *prior))

    def residual(self, samples: Tensor) -> Tensor | None:
        """The equation's residual on physical samples [N, C, H, W], or None for a model without one."""
        equation = EQUATIONS.get(self.config.equation)
        return equation.residual(*samples.unbind(1), self.config.spacing) if equation and equation.residual else None

    @torch.no_grad()
    def __call__(
        self,
        observations: Observation | Sequence[Observation] = (),
        batch_size: int | None = None,
        sampler: str = "covariance",
        num_inference_steps: int | None = None,
        guidance_scale: float | Mapping[str, float] | None = None,
        pde_weight: float | None = None,
        temperature: float | None = None,
        generator: Generators | None = None,
        micro_batch: int | None = None,
        rounded: bool = True,
        return_dict: bool = True,
    ) -> Any:
        """Draw fields from the posterior or, without observations, from the prior.

        Args:
            batch_size: How many samples.
            sampler: `covariance`, `diffusionpde`, `fundps`, `daps`, or `gaussian` for a Gaussian process.
            guidance_scale: DiffusionPDE's ζ, one or one for each field; or FunDPS's λ.
            pde_weight: DiffusionPDE's ζ_pde; by default 1 where the model has a residual.
            temperature: DAPS's η; by default 0.25.
            generator: One for the batch, or one for each sample.
            micro_batch: The most samples that the network takes at once. It changes only rounding.
            rounded: Round a field that took only two values in training to the nearer of them.
        """
        observations = [observations] if isinstance(observations, Observation) else list(observations)
        steps = num_inference_steps
        options = {"guidance_scale": guidance_scale, "pde_weight": pde_weight, "temperature": temperature}
        self._check(sampler, observations, options | {"num_inference_steps": steps})
        config, count = self.config, self._count(batch_size, generator)
        observations = list(map(self.bound, observations))
        micro_batch = micro_batch or self.default_micro_batch()
        arguments = (self.covariance, observations, count, micro_batch, generator, self.progress_bar)
        problem = Problem(self.denoise, self.to_fields, self.field_units(), *arguments)

        steps = steps or _PUBLISHED_STEPS.get(sampler, config.num_inference_steps)
        span = self.scheduler.config.sigma_min, self.scheduler.config.sigma_max
        if sampler == "covariance":
            z = guided.covariance_guidance(problem, self.scheduler, steps)
        elif sampler == "gaussian":
            if observations and problem.matrix is None:
                raise UserError("A Gaussian process takes only linear observations. Use another sampler.")
            z = guided.gaussian_process(problem)
        elif sampler == "daps":
            z = published.daps(problem, steps, span, 0.25 if temperature is None else temperature)
        elif sampler == "fundps":
            assert not isinstance(guidance_scale, Mapping)
            z = published.fundps(problem, noise_levels("edm", steps, *span), guidance_scale)
        else:
            pde_loss = self._pde_loss(pde_weight, problem)
            z = published.diffusionpde(problem, noise_levels("edm", steps, *span), guidance_scale, pde_loss)

        z = z if "guidance_scale" in SAMPLERS[sampler] else problem.tightened(z)
        if observations and not (z.abs() < _DIVERGED * config.normalization_scale).all():
            remedy = "Lower the guidance scale" if "guidance_scale" in SAMPLERS[sampler] else "Raise the noise"
            raise UserError(f"The sampler {sampler} diverged. {remedy}, and check the observations' units.")
        output = self._output(z, rounded)
        return output if return_dict else output.to_tuple()

    def generators(self, count: int, *seed: int | str) -> list[torch.Generator]:
        """With these, sample i depends on the seed and i alone."""
        return numbered_generators(range(self._count(count, None)), *seed)

    def default_micro_batch(self) -> int:
        """A backward pass keeps every activation, so this is smaller than for images."""
        return min(1024, max(1, (2**14 if self.device.type == "cpu" else 2**17) // math.prod(self.sample_shape[1:])))

    def _check(self, sampler: str, observations: list[Observation], options: dict[str, Any]) -> None:
        if sampler not in SAMPLERS:
            raise UserError(
                f"Unknown sampler {sampler!r}.{did_you_mean(sampler, SAMPLERS)} Known: {listing(SAMPLERS)}."
            )
        if not all(isinstance(observation, Observation) for observation in observations):
            raise UserError("observations should be an hfgen.Observation, or a list of them.")
        if not observations and sampler in _PUBLISHED_STEPS:
            raise UserError(f"The sampler {sampler} needs observations. Leave it out to draw from the prior.")
        if not isinstance(self.scheduler, EDMScheduler):
            raise UserError(f"This pipeline needs an EDMScheduler, not a {type(self.scheduler).__name__}.")
        for name, value in options.items():
            if value is not None and name not in SAMPLERS[sampler]:
                takers = listing(other for other, taken in SAMPLERS.items() if name in taken)
                raise UserError(f"The sampler {sampler} takes no {name}; that is for {takers}.")
            if isinstance(value, Mapping) and (sampler != "diffusionpde" or value.keys() - set(self.fields)):
                raise UserError(f"Only diffusionpde takes a {name} for each field, of {listing(self.fields)}.")
            numbers = value.values() if isinstance(value, Mapping) else [] if value is None else [value]
            lowest = 1 if name == "num_inference_steps" else 0
            if not all(lowest <= number < math.inf for number in numbers):
                raise UserError(f"{name}={value} is out of range.")

    def _count(self, batch_size: int | None, generator: Generators | None) -> int:
        generators = len(generator) if isinstance(generator, list) else None
        count = (generators or 1) if batch_size is None else batch_size
        if count < 1 or generators not in (None, count):
            raise UserError(f"The batch needs a size of at least 1, with one generator or as many; it has {count}.")
        most = MAX_VALUES // math.prod(self.sample_shape)
        if count > most:
            raise UserError(f"At most {most:,} samples of this size are drawn at once. Draw more with other seeds.")
        return count

    def _pde_loss(self, weight: float | None, problem: Problem) -> Any:
        def loss(z: Tensor) -> Tensor | None:
            residual = self.residual(torch.stack(list(self.to_fields(z).values()), dim=1))
            scale = (1 if weight is None else weight) / math.prod(z.shape[2:])
            return None if residual is None else scale * residual.flatten(1).norm(dim=1)

        has_residual = loss(problem.as_samples(problem.mean[None])) is not None
        if weight and not has_residual:
            raise UserError("This model has no residual for pde_weight to act on. In training, data.equation gives it.")
        return loss if has_residual else None

    def _output(self, z: Tensor, rounded: bool) -> FieldPipelineOutput:
        samples = torch.stack(list(self.to_fields(z).values()), dim=1).cpu().numpy()
        for channel, levels in enumerate(self.config.levels):
            if rounded and levels:
                samples[:, channel] = np.where(samples[:, channel] > sum(levels) / 2, levels[1], levels[0])
            if self.is_logged(self.fields[channel]):
                samples[:, channel] = samples[:, channel].clip(0)
        samples = samples if self.mask is None else np.where(self.mask, np.nan, samples)
        mean, std = samples.mean(0, np.float64), samples.std(0, np.float64, ddof=int(len(samples) > 1))
        return FieldPipelineOutput(samples, mean.astype(np.float32), std.astype(np.float32), self.fields)
