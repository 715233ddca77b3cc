"""What a sampler works on: a denoiser and a likelihood, both in the model's normalised units."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from hfgen.diffusionpde.covariance import Basis, FieldCovariance, precise
from hfgen.diffusionpde.posterior.observations import Boxes, Fields, Observation
from hfgen.errors import UserError
from hfgen.pipelines.image import Generators

MAX_SOLVED_VALUES = 4096
"""The limit on observed values, for the samplers that solve a system with a row for each."""
LEAST_NOISE = 2e-3
"""The lowest noise level that a sampler visits, in normalised units. Finer sensors count as this until `tightened`."""

_JACOBIAN_VALUES = 2**22
_RIDGE = 1e-3


@dataclass
class Problem:
    denoise: Callable[..., Tensor]
    """D(x, sigma)."""
    to_fields: Callable[[Tensor, bool], Fields]
    """From normalised samples to physical fields; if asked, with the logarithms of those that are modelled so."""
    field_units: dict[str, float]
    """How much of each field one normalised unit is."""
    covariance: FieldCovariance
    observations: Sequence[Observation]
    count: int
    micro_batch: int
    generator: Generators | None
    progress: Callable[[Iterable[Any]], Iterable[Any]] = iter

    def __post_init__(self) -> None:
        self.shape, self.device = tuple(self.covariance.config.sample_shape), self.covariance.mean.device
        self.mean, self.variances = precise(self.covariance.mean), precise(self.covariance.variances)
        self.units = [self._unit(observation) for observation in self.observations]
        """How much of each observed quantity one normalised unit is."""
        self.sizes = [len(observation.values) for observation in self.observations]
        pairs, nothing = list(zip(self.observations, self.units, strict=True)), torch.zeros(0)
        self.values = torch.cat([nothing, *(seen.values / unit for seen, unit in pairs)]).float().to(self.device)
        self.stated_noise = torch.cat([nothing, *(seen.noise / unit for seen, unit in pairs)]).to(self.mean)
        self.noise = self.stated_noise.clamp(min=LEAST_NOISE)

    @cached_property
    def basis(self) -> Basis:
        return self.covariance.basis()

    def normal(self, *shape: int) -> Tensor:
        """[count, *shape]. A sample with a generator of its own gets the same numbers in any batch."""
        return randn_tensor((self.count, *shape), self.generator, self.device, torch.float32)

    def in_micro_batches(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return torch.cat([function(part).detach() for part in x.split(self.micro_batch)])

    def misfit(self, z: Tensor) -> Tensor:
        """y − h(z), as [N, observed values]."""
        fields = {logs: self.to_fields(z, logs) for logs in set(map(_takes_logs, self.observations))}
        pairs = zip(self.observations, self.units, strict=True)
        return self.values - torch.cat(
            [_observe(seen, fields[_takes_logs(seen)]) / unit for seen, unit in pairs], dim=1
        )

    def tightened(self, z: Tensor) -> Tensor:
        """With the least change that shrinks the misfit of sensors finer than `LEAST_NOISE` to their own noise."""
        if not (self.stated_noise < self.noise).any():
            return z
        excess, shifts = precise(self.in_micro_batches(self.misfit, z)) * (1 - self.stated_noise / self.noise), []
        for some, a in self.jacobians(z):
            system = a @ a.T
            system.diagonal().add_(_RIDGE * system.diagonal().mean())
            shifts.append(torch.linalg.solve_ex(system, excess[some], left=False).result @ a)
        return z + self.as_samples(torch.cat(shifts))

    def jacobians(self, z: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """A = ∂h/∂z as float64 [observed values, values], for some of the samples z: for all, where h is linear."""
        if self.matrix is not None:
            yield slice(None), self.matrix
        else:
            yield from ((slice(index, index + 1), self._jacobian(point)) for index, point in enumerate(z))

    @cached_property
    def matrix(self) -> Tensor | None:
        """The A of a linear h; otherwise None."""
        if len(self.values) > MAX_SOLVED_VALUES:
            raise UserError(
                f"This sampler takes up to {MAX_SOLVED_VALUES:,} observed values, not {len(self.values):,}. Keep every "
                "second row and column, give block means, or use the sampler fundps."
            )
        weights = torch.randn(len(self.values), generator=torch.Generator().manual_seed(0)).to(self.device)
        gradients = self._vjp(self._probes, weights.expand(len(self._probes), -1))
        is_linear = ((gradients - gradients[0]).norm(dim=1) <= 1e-4 * gradients[0].norm()).all()
        return self._jacobian(self._probes[0]) if is_linear else None

    @cached_property
    def _probes(self) -> Tensor:
        """Some draws of the data's Gaussian, always the same."""
        white = torch.randn(16, len(self.variances), generator=torch.Generator().manual_seed(0))
        return self.as_samples(self.mean + self.basis.synthesise(self.variances.sqrt() * white.to(self.mean)))

    def as_samples(self, flat: Tensor) -> Tensor:
        return flat.float().to(self.device).unflatten(1, self.shape)

    def _jacobian(self, point: Tensor) -> Tensor:
        rows = torch.eye(len(self.values), device=self.device).split(max(1, _JACOBIAN_VALUES // point.numel()))
        return torch.cat([precise(self._vjp(point.expand(len(some), *self.shape), some)) for some in rows])

    def _vjp(self, z: Tensor, weights: Tensor) -> Tensor:
        with torch.enable_grad():
            z = z.detach().clone().requires_grad_()
            return -torch.autograd.grad(self.misfit(z), z, weights)[0].flatten(1)

    def _unit(self, observation: Observation) -> float:
        """The unit of the observed field or, for another operator, twice the spread of its output under the prior."""
        with torch.enable_grad():
            outputs = _observe(
                observation, self.to_fields(self._probes.clone().requires_grad_(), _takes_logs(observation))
            )
        if not outputs.requires_grad:
            raise UserError("The observation's operator must be differentiable. Write it in PyTorch, without detach.")
        if observation.field:
            return self.field_units[observation.field]
        unit = 2 * precise(outputs.detach()).var(0).mean().sqrt().item()
        if not 0 < unit < float("inf"):
            raise UserError(
                "The observation's operator is constant or not finite on noisy fields, which may leave the physical "
                "range. Clamp what goes into a logarithm or a root."
            )
        return unit


def _takes_logs(observation: Observation) -> bool:
    return isinstance(observation.operator, Boxes) and observation.operator.of_logs


def _observe(observation: Observation, fields: Fields) -> Tensor:
    outputs, count = observation.operator(fields), len(next(iter(fields.values())))
    if (
        not isinstance(outputs, Tensor)
        or outputs.shape[:1] != (count,)
        or outputs[0].numel() != len(observation.values)
    ):
        given = list(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
        raise UserError(
            f"The observation has {len(observation.values)} values, but for {count} samples its operator gives {given}."
        )
    return outputs.reshape(count, -1).float()
