"""A phase's gradient over the global batch: accumulated over micro-batches, and averaged over processes."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hfgen.graphs import Recorder, Replayed
from hfgen.methods.base import Batch, Loss, Phase
from hfgen.precision import autocast
from hfgen.randomness import SampleRandom
from hfgen.training.updater import Guard, Tensors
from hfgen.world import World


class _Objective(nn.Module):
    """A phase as a module that owns what the phase trains, which is the form that DDP wraps."""

    def __init__(self, phase: Phase) -> None:
        super().__init__()
        self.loss = phase.loss
        self.trained = nn.ModuleList(network for optimizer in phase.optimizers for network in optimizer.networks)

    def forward(self, samples: Tensor, labels: Tensor | None, keys: Tensor) -> Loss:
        return self.loss(Batch(samples, labels, SampleRandom(keys)))


class Gradient:
    """With `overlaps`, DDP exchanges gradients during the last backward pass. Otherwise one reduction follows it."""

    def __init__(self, phase: Phase, guard: Guard, world: World, precision: str, overlaps: bool) -> None:
        self.phase, self.guard, self.world, self.precision, self.overlaps = phase, guard, world, precision, overlaps
        self.objective: nn.Module = _Objective(phase)
        self.parameters = list(self.objective.parameters())
        self._replayed: Callable[..., Any] | None = None
        if overlaps:
            warnings.filterwarnings("ignore", "Grad strides do not match")  # they differ only along axes of length 1
            warnings.filterwarnings("ignore", ".*broadcast_buffers", FutureWarning)  # Accelerate still passes it
            self.objective = world.accelerator.prepare_model(self.objective)

    def record_with(self, recorder: Recorder) -> None:
        """From now on, replay each micro-batch's forward and backward pass as a graph. Earlier graphs are dropped."""
        self._replayed = Replayed(self._taken_aside, recorder, f"the phase {self.phase.name}")

    def __call__(self, samples: Tensor, labels: Tensor | None, keys: Tensor, micro_batch: int) -> Tensors:
        """Leave the gradient on the parameters, and return the values to log."""
        parts = [slice(start, start + micro_batch) for start in range(0, len(samples), micro_batch)]
        logged: Tensors = {}
        sums: list[Tensor] = []
        for part in parts:
            inputs = samples[part], None if labels is None else labels[part], keys[part], len(parts)
            if self._replayed is None:
                with contextlib.nullcontext() if part is parts[-1] else self.world.accelerator.no_sync(self.objective):
                    values = self._backward(*inputs)
            else:
                values, found = self._replayed(*inputs)
                if sums:
                    torch._foreach_add_(sums, list(found.values()))
                else:
                    sums = [gradient if part is parts[-1] else gradient.clone() for gradient in found.values()]
            logged = {name: logged.get(name, 0) + value for name, value in values.items()}
        if sums:
            for index, gradient in zip(found, sums, strict=True):
                self.parameters[index].grad = gradient
        if self.world.size > 1 and not self.overlaps:
            self._average()
        return logged

    def _backward(self, samples: Tensor, labels: Tensor | None, keys: Tensor, parts: int) -> Tensors:
        with autocast(self.world.device, self.precision):
            result = self.objective(samples, labels, keys)
        (loss, extras), scale = result if isinstance(result, tuple) else (result, {}), self.guard.loss_scale
        ((loss if scale is None else loss.float() * scale) / parts).backward()
        return {name: value.detach().float() / parts for name, value in ({"loss": loss} | extras).items()}

    def _taken_aside(self, *inputs: Any) -> tuple[Tensors, dict[int, Tensor]]:
        """`_backward` as a function: the gradients are its outputs, by the parameter's index."""
        try:
            values = self._backward(*inputs)
            return values, {index: p.grad for index, p in enumerate(self.parameters) if p.grad is not None}
        finally:
            self.objective.zero_grad()

    def _average(self) -> None:
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        flat = self.world.mean(torch.cat([gradient.flatten() for gradient in gradients]))
        means = flat.split([gradient.numel() for gradient in gradients])
        torch._foreach_copy_(gradients, [mean.view(own.shape) for mean, own in zip(means, gradients, strict=True)])
