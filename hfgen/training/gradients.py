"""A phase's gradient over the global batch: accumulated over micro-batches, and averaged over processes."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hfgen.method import Batch, Loss, Phase
from hfgen.runtime.precision import autocast
from hfgen.runtime.randomness import SampleRandom
from hfgen.runtime.world import World
from hfgen.training.fast.path import FastPath
from hfgen.training.updater import Guard, Tensors

_ALIGNMENT = 16
"""In elements. Fused optimisers are faster on tensors that start at such a place."""


class Inputs(NamedTuple):
    """A batch as plain tensors, which a graph can take."""

    samples: Tensor
    labels: Tensor | None
    keys: Tensor

    def map(self, function: Callable[[Tensor], Tensor]) -> "Inputs":
        return Inputs(
            function(self.samples), None if self.labels is None else function(self.labels), function(self.keys)
        )

    def split(self, size: int) -> "list[Inputs]":
        return [self.map(itemgetter(slice(start, start + size))) for start in range(0, len(self.samples), size)]

    def shuffled(self) -> "Inputs":
        """In another order and with other noise, but laid out alike."""
        return self.map(lambda x: torch.empty_like(x).copy_(x.roll(1, 0)))._replace(keys=self.keys ^ 1)


class GradientBuffer:
    """One block of memory that sums an optimiser's gradients, and that processes can average in place."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self.parameters = list(parameters)

    @cached_property
    def _memory(self) -> tuple[list[Tensor], list[Tensor]]:
        """A block for each dtype, and each parameter's place there, in the parameter's own layout."""
        sizes: Counter[torch.dtype] = Counter()
        offsets = []
        for parameter in self.parameters:
            offsets.append(sizes[parameter.dtype])
            sizes[parameter.dtype] += parameter.numel() + -parameter.numel() % _ALIGNMENT
        blocks = {dtype: self.parameters[0].new_zeros(size, dtype=dtype) for dtype, size in sizes.items()}
        places = zip(self.parameters, offsets, strict=True)
        return list(blocks.values()), [blocks[p.dtype].as_strided(p.shape, p.stride(), offset) for p, offset in places]

    def zero(self) -> None:
        for block in self._memory[0]:
            block.zero_()

    def absorb(self) -> list[int]:
        """Add the gradients that the parameters hold, and take those away. Returns which parameters had one."""
        found = {index: p.grad for index, p in enumerate(self.parameters) if p.grad is not None}
        if found:
            torch._foreach_add_([self._memory[1][index] for index in found], list(found.values()))
        for index in found:
            self.parameters[index].grad = None
        return list(found)

    def lend(self, indices: Iterable[int]) -> None:
        for index in indices:
            self.parameters[index].grad = self._memory[1][index]

    def average(self, world: World) -> None:
        for block in self._memory[0]:
            world.average_in_place(block)

    def release(self) -> None:
        vars(self).pop("_memory", None)


class _Objective(nn.Module):
    """A phase as a module that owns what the phase trains, which is the form that DDP wraps."""

    def __init__(self, phase: Phase) -> None:
        super().__init__()
        self.loss = phase.loss
        self.trained = nn.ModuleList(network for optimizer in phase.optimizers for network in optimizer.networks)

    def forward(self, samples: Tensor, labels: Tensor | None, keys: Tensor) -> Loss:
        return self.loss(Batch(samples, labels, SampleRandom(keys)))


class Gradient:
    """DDP exchanges gradients during the last backward pass. Without it, they are summed in `buffers` and reduced."""

    def __init__(
        self, phase: Phase, guard: Guard, buffers: list[GradientBuffer], fast: FastPath, passes: int, suits_ddp: bool
    ) -> None:
        self.phase, self.guard, self.buffers, self.fast, self.world = phase, guard, buffers, fast, fast.world
        self.passes, self.suits_ddp = passes, suits_ddp
        self.objective = _Objective(phase)
        self.parameters = [parameter for buffer in buffers for parameter in buffer.parameters]
        self.ddp: nn.Module | None = None

    @property
    def loss_scale(self) -> Tensor | None:
        return self.guard.scale if self.fast.precision == "fp16" else None

    @property
    def is_graphed(self) -> bool:
        return self.phase.name in self.fast.graphs

    @property
    def uses_buffers(self) -> bool:
        return self.is_graphed or (self.world.size > 1 and self.ddp is None)

    def distribute(self) -> None:
        warnings.filterwarnings("ignore", "Grad strides do not match")  # they differ only along axes of length 1
        warnings.filterwarnings("ignore", ".*broadcast_buffers", FutureWarning)  # Accelerate still passes it
        self.ddp = self.world.accelerator.prepare_model(self.objective)

    def warm_up(self, inputs: Inputs) -> None:
        for buffer in self.buffers:
            buffer.zero()  # so that it is allocated on the stream that updates the weights
        self.fast.graphs.warm_up(self._into_buffers, inputs)

    def capture(self, inputs: Inputs) -> None:
        self.fast.graphs.capture(self.phase.name, self._into_buffers, inputs)

    def accumulate(self, parts: Sequence[Inputs], alone: bool = False) -> Tensors:
        """Leave the sum of the parts' gradients on the parameters, and return the values to log."""
        logged: Tensors = {}
        filled: list[set[int]] = [set() for _ in self.buffers]
        uses_buffers = self.is_graphed or (self.uses_buffers and not alone)
        for buffer in self.buffers if uses_buffers else ():
            buffer.zero()
        for part in parts:
            if uses_buffers:
                replay = partial(self.fast.graphs.replay, self.phase.name)
                values, indices = replay(part) if self.is_graphed else self._into_buffers(*part)
                filled = [known.union(new) for known, new in zip(filled, indices, strict=True)]
            elif self.ddp is None or alone:
                values = self._backward(self.objective, *part)
            else:
                with contextlib.nullcontext() if part is parts[-1] else self.world.accelerator.no_sync(self.ddp):
                    values = self._backward(self.ddp, *part)
            logged = {name: logged.get(name, 0) + value for name, value in values.items()}
        for buffer, own in zip(self.buffers, filled, strict=True):
            buffer.lend(own)
        return logged

    def average(self) -> None:
        for buffer in self.buffers:
            buffer.average(self.world)

    def clear(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def _backward(self, objective: nn.Module, samples: Tensor, labels: Tensor | None, keys: Tensor) -> Tensors:
        try:
            with autocast(samples.device, self.fast.precision):
                result = objective(samples, labels, keys)
            (loss, extras), scale = result if isinstance(result, tuple) else (result, {}), self.loss_scale
            ((loss if scale is None else loss.float() * scale) / self.passes).backward()
        except BaseException:
            self.clear()  # the pass may be tried again
            raise
        return {name: value.detach().float() / self.passes for name, value in ({"loss": loss} | extras).items()}

    def _into_buffers(self, samples: Tensor, labels: Tensor | None, keys: Tensor) -> tuple[Tensors, list[list[int]]]:
        """What a graph holds. Its own copy of the gradient lives only during a pass, in the activations' memory."""
        values = self._backward(self.objective, samples, labels, keys)
        return values, [buffer.absorb() for buffer in self.buffers]
