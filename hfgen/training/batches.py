"""From what the loader read to what a method sees, on the device."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from hfgen.data.dataset import DataInfo, Dataset
from hfgen.data.loader import Loader, Share
from hfgen.methods.base import Batch
from hfgen.pipelines.pictures import from_bytes
from hfgen.precision import autocast, memory_format
from hfgen.randomness import SampleRandom, derive_seed
from hfgen.training.latents import Latents


@dataclass
class Batches:
    data: DataInfo
    device: torch.device
    precision: str
    micro_batch: int
    latents: Latents | None

    def samples(self, stored: Tensor, random: SampleRandom) -> Tensor:
        if self.latents:
            # Some autoencoders overflow in fp16.
            with autocast(self.device, self.precision.replace("fp16", "fp32")):
                stored = self.latents(stored, random, self.micro_batch)
        elif stored.dtype == torch.uint8:
            stored = from_bytes(stored)
        return stored.contiguous(memory_format=memory_format(self.device)) if stored.ndim == 4 else stored

    def labels(self, stored: Tensor) -> Tensor | None:
        if self.data.label_dim:
            return stored
        if not self.data.num_classes:
            return None
        return (stored[:, None] == torch.arange(self.data.num_classes, device=stored.device)).float()

    def upload(self, values: np.ndarray | Tensor) -> Tensor:
        tensor = torch.as_tensor(values)
        if self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def fixed(self, dataset: Dataset, count: int, size: int, rank: int = 0, processes: int = 1) -> Iterator[Batch]:
        """One process's share of about `count` samples, `size` at a time. Every call gives the same, noise included."""
        steps = -(-min(count, dataset.info.count) // size)
        with Loader(dataset, 0, size, rank=rank, processes=processes) as loader:
            for share in islice(loader, steps):
                yield self._batch(share)

    def _batch(self, share: Share) -> Batch:
        latents, noise = (
            SampleRandom(self.upload(SampleRandom.at(derive_seed(purpose), torch.from_numpy(share.positions)).keys))
            for purpose in ("latents", "noise")
        )
        return Batch(self.samples(self.upload(share.samples), latents), self.labels(self.upload(share.labels)), noise)
