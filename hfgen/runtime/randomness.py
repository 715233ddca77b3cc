"""Random numbers that depend on a seed and on a sample's place in the run, and on nothing else."""

import hashlib
import math
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Self

import torch
from torch import Tensor

_MASK = 0xFFFFFFFF


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that is unrelated to the seed of any other `parts`."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def numbered_generators(numbers: Iterable[int], *seed: int | str) -> list[torch.Generator]:
    """A generator for each sample, which depends on the seed and on the sample's number alone."""
    return [torch.Generator().manual_seed(derive_seed(*seed, "sample", number)) for number in numbers]


def seed_generators(device: torch.device, seed: int) -> None:
    """PyTorch's own generators, of the CPU and of the device, from which dropout draws."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def preserved_generators(device: torch.device) -> AbstractContextManager[None]:
    """A context after which those generators are where they were."""
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)


def _mix(x: Tensor) -> Tensor:
    """A bijective 32-bit hash held in int64. Both multipliers are below 2³¹, so nothing overflows."""
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _MASK
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _MASK
    return x ^ (x >> 15)


class SampleRandom:
    """One stream of random numbers for each sample of a batch. Every draw has the shape [samples, *shape].

    The numbers are a hash of (the sample's key, the draw's ordinal, the element's index). A sample therefore gets the
    same ones in any batch, on any process and device, and there is no generator state to save or to synchronise.
    """

    def __init__(self, keys: Tensor) -> None:
        """`keys`: [samples, 2] integers below 2³²."""
        self.keys = keys
        self.draws = 0

    @classmethod
    def at(cls, seed: int, indices: Tensor) -> Self:
        """The streams of the samples numbered `indices` (each below 2³²)."""
        low = _mix(_mix(indices) ^ (seed & _MASK))
        high = _mix(low ^ ((seed >> 32) & _MASK))
        return cls(torch.stack([low, high], dim=1))

    def uniform(self, *shape: int) -> Tensor:
        """Uniform on the open interval (0, 1)."""
        self.draws += 1
        low, high = _mix((self.keys + _mix(torch.full_like(self.keys, self.draws))) & _MASK).unsqueeze(2).unbind(1)
        elements = torch.arange(math.prod(shape), device=self.keys.device)
        bits = _mix(_mix(elements ^ low) ^ high) >> 9
        return ((bits.float() + 0.5) * 2.0**-23).reshape(-1, *shape)

    def normal(self, *shape: int) -> Tensor:
        return math.sqrt(2) * torch.erfinv(2 * self.uniform(*shape) - 1)

    def chance(self, probability: float | Tensor, *shape: int) -> Tensor:
        """1.0 with the given probability, else 0.0."""
        return (self.uniform(*shape) < probability).float()
