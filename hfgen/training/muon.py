"""Muon (K. Jordan, 2024): momentum, orthogonalised. Its scale is that of arXiv 2502.16982, so Adam's rates suit it."""

import math
import re
from collections import defaultdict

import torch
from torch import Tensor, nn

from hfgen.run_folder.checkpoints import Tensors
from hfgen.training.sharding import count_shards, local_shard, on_whole_matrices, sharded_like

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_MAX_STACK = 2**25
"""In elements, for each process. It bounds the memory of one batched update."""

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_OUTSIDE_THE_BLOCKS = re.compile(
    r"emb|logvar|lora_|(^|[._])(stem|squeeze|head|conv_in|conv_out|proj_out_\d|affine|modulation|conditions|norm\d?)(\.|$)"
)
"""The stem, the head, embeddings, modulation and adapters, as hfgen and Diffusers name them."""


def hidden_weights(network: nn.Module) -> list[nn.Parameter]:
    """The weights of the convolutions and linear layers inside its blocks.

    A layer of another class joins them by setting `is_linear_map`. A weight with one row or column is no matrix.
    """
    weights = [
        layer.get_parameter("weight")
        for path, layer in network.named_modules()
        if (isinstance(layer, _LAYERS) or getattr(layer, "is_linear_map", False))
        and "weight" in dict(layer.named_parameters(recurse=False))
        and not _OUTSIDE_THE_BLOCKS.search(path)
    ]
    return [weight for weight in weights if min(weight.shape[:2]) > 1]


def orthogonalise(x: Tensor) -> Tensor:
    """[B, m, n] with each matrix's singular values brought near 1, by a Newton-Schulz iteration."""
    if x.shape[1] > x.shape[2]:
        return orthogonalise(x.mT).mT
    a, b, c = _NEWTON_SCHULZ
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        x = x.bfloat16()
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.Optimizer):
    """Weights of equal shape are updated together. Each is a matrix of its outputs by all else."""

    def __init__(self, parameters: dict[str, nn.Parameter], momentum: float, weight_decay: float) -> None:
        super().__init__(parameters.values(), {})
        self.momentum, self.weight_decay = momentum, weight_decay
        alike: defaultdict[object, list[nn.Parameter]] = defaultdict(list)
        for weight in parameters.values():
            alike[weight.shape, weight.dtype].append(weight)
        self.stacks: list[tuple[list[nn.Parameter], Tensor]] = []
        """Weights, and this process's shards of their momenta."""
        for weights in alike.values():
            size = max(1, _MAX_STACK // weights[0].numel()) * count_shards(weights[0])
            for part in (weights[start : start + size] for start in range(0, len(weights), size)):
                self.stacks.append(
                    (part, torch.stack([torch.zeros_like(local_shard(weight)) for weight in part]).contiguous())
                )
        momenta = {weight: own for weights, stack in self.stacks for weight, own in zip(weights, stack, strict=True)}
        self.momenta: Tensors = {
            f"{name}.momentum": sharded_like(weight, momenta[weight]) for name, weight in parameters.items()
        }

    @torch.no_grad()
    def update(self, rate: float, skip: Tensor, divisor: Tensor | None) -> None:
        """`skip` is 1.0 or 0.0, and gradients are divided by `divisor`. Neither is read on the host."""
        takes, is_skipped = 1 - skip, skip.bool()
        for weights, stack in self.stacks:
            rows = [row for row, weight in enumerate(weights) if weight.grad is not None]
            if not rows:
                continue
            used, is_whole = [local_shard(weights[row]) for row in rows], len(rows) == len(weights)
            momentum = stack if is_whole else torch.stack([stack[row] for row in rows])
            gradient = torch.stack([local_shard(weight.grad) for weight in weights if weight.grad is not None])
            gradient = (gradient if divisor is None else gradient / divisor).masked_fill_(is_skipped, 0)
            momentum.lerp_(gradient, takes * (1 - self.momentum))
            if not is_whole:
                torch._foreach_copy_([stack[row] for row in rows], momentum.unbind())
            nesterov = gradient.lerp_(momentum, self.momentum).flatten(2)
            scale = takes * (rate * 0.2 * math.sqrt(max(len(weights[0]), nesterov.shape[2])))
            directions = on_whole_matrices(orthogonalise, nesterov, weights[0])
            steps = (directions.to(stack.dtype) * scale).reshape(gradient.shape)
            if self.weight_decay:
                torch._foreach_mul_(used, 1 - takes * rate * self.weight_decay)
            torch._foreach_sub_(used, steps.unbind())
