"""A phase, prepared for training: its loss as a module, its optimisers, its grad scaler and its gradient's memory."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from hfgen.method import Batch, Loss, Phase
from hfgen.run_folder.checkpoints import Tensors
from hfgen.runtime.randomness import SampleRandom
from hfgen.runtime.world import World
from hfgen.training.optimizers import PreparedOptimizer

pytree.register_pytree_node(  # so that a CUDA graph finds the tensors of a batch
    Batch,
    lambda batch: ([batch.samples, batch.labels, batch.random.keys, dict(batch.condition), batch.pixels], None),
    lambda parts, _: Batch(parts[0], parts[1], SampleRandom(parts[2]), parts[3], parts[4]),  # type: ignore[index]
)

INITIAL_SCALE, GROWTH_INTERVAL = 2.0**8, 1000
_ALIGNMENT = 16
"""In elements. Fused optimisers are faster on tensors that start at such a place."""


class GradientBuffer:
    """One block of memory that sums an optimiser's gradients, for graphs and for the phases that DDP gets wrong."""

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

    def collect(self) -> list[int]:
        """Add the gradients that the parameters hold, and take those away. Returns which parameters had one."""
        found = {index: p.grad for index, p in enumerate(self.parameters) if p.grad is not None}
        if found:
            torch._foreach_add_([self._memory[1][index] for index in found], list(found.values()))
        for index in found:
            self.parameters[index].grad = None
        return list(found)

    def attach(self, indices: Iterable[int]) -> None:
        """Make the sums those parameters' gradients."""
        for index in indices:
            self.parameters[index].grad = self._memory[1][index]

    def average(self, world: World) -> None:
        for block in self._memory[0]:
            world.average_in_place(block)

    def release(self) -> None:
        vars(self).pop("_memory", None)


class _Objective(nn.Module):
    """A phase's loss as a module that owns what the phase trains, which is the form that DDP wraps."""

    def __init__(self, phase: Phase) -> None:
        super().__init__()
        self.loss = phase.loss
        self.trained = nn.ModuleList(network for optimizer in phase.optimizers for network in optimizer.networks)

    def forward(self, batch: Batch) -> Loss:
        # The streams start again, so that a pass that is repeated draws the same noise.
        return self.loss(replace(batch, random=SampleRandom(batch.random.keys)))


class PreparedPhase:
    def __init__(
        self,
        phase: Phase,
        optimizers: list[PreparedOptimizer],
        buffers: list[GradientBuffer],
        suits_ddp: bool,
        device: torch.device,
    ) -> None:
        self.name, self.every, self.static = phase.name, phase.every, phase.static
        self.optimizers, self.buffers, self.suits_ddp = optimizers, buffers, suits_ddp
        self.parameters = [parameter for optimizer in optimizers for parameter in optimizer.parameters.values()]
        self.objective = _Objective(phase)
        self.ddp: nn.Module | None = None
        """The objective, once its backward pass exchanges gradients: wrapped in DDP, or as it is under FSDP."""
        self.scaler = torch.amp.GradScaler(device.type, INITIAL_SCALE, growth_interval=GROWTH_INTERVAL)
        """Used under fp16. Each phase has its own, since a penalty's gradient can be far smaller than a loss's."""
        self.scaler.scale(torch.zeros((), device=device))  # allocates the scale now, and not inside a graph
        self.skipped, self.streak = (torch.zeros((), dtype=torch.int64, device=device) for _ in range(2))
        """How many updates were skipped: in all, and in a row up to now."""

    def count_update(self, skip: Tensor) -> None:
        self.skipped += skip
        self.streak.add_(1).mul_(skip)

    def average_gradients(self, world: World) -> None:
        for buffer in self.buffers:
            buffer.average(world)

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def state(self) -> Tensors:
        """This waits for the device."""
        scaler = self.scaler.state_dict()
        scale, clean = torch.tensor(scaler["scale"]), torch.tensor(scaler["_growth_tracker"])
        return {"scale": scale, "clean": clean, "streak": self.streak, "skipped": self.skipped}

    def restore(self, state: Tensors) -> None:
        saved = {"scale": float(state["scale"]), "_growth_tracker": int(state["clean"]) % GROWTH_INTERVAL}
        self.scaler.load_state_dict(self.scaler.state_dict() | saved)
        self.streak.copy_(state["streak"])
        self.skipped.copy_(state["skipped"])
