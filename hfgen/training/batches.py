"""From what the loader read to what a method sees, on the device."""

from collections import deque
from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from hfgen.data.dataset import DataInfo, Dataset
from hfgen.data.loader import Loader, LocalBatch
from hfgen.method import Batch
from hfgen.pipelines.drawing import from_bytes
from hfgen.runtime import crashes
from hfgen.runtime.precision import autocast, laid_out
from hfgen.runtime.randomness import SampleRandom, derive_seed
from hfgen.training.fast.path import FastPath
from hfgen.training.latents import Latents

_STEPS_AHEAD, _UPLOADS_AHEAD = 2, 32


class Batches:
    def __init__(self, data: DataInfo, fast: FastPath, micro_batch: int, latents: Latents | None) -> None:
        self.data, self.fast, self.device = data, fast, fast.world.device
        self.micro_batch, self.latents = micro_batch, latents
        self._in_flight: deque[torch.Event] = deque()
        self._sources: list[Tensor] = []

    def samples(self, stored: Tensor, random: SampleRandom) -> Tensor:
        if self.latents:
            # Some autoencoders overflow in fp16.
            with autocast(self.device, self.fast.precision.replace("fp16", "fp32")):
                stored = self.latents(stored, random, self.micro_batch)
        elif stored.dtype == torch.uint8:
            stored = from_bytes(stored)
        return laid_out(stored) if stored.ndim == 4 else stored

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
        if self.device.type == "cpu":
            return tensor
        self._sources.append(tensor.clone())  # an Apple GPU reads the host's memory later, even if it has been freed
        return self._sources[-1].to(self.device, non_blocking=True)

    def keep_pace(self) -> None:
        """Let the host run only a little ahead of a GPU, so that the clock and a signal mean what they say."""
        if self.device.type == "cuda":
            self._in_flight.append(torch.cuda.current_stream().record_event())
            if len(self._in_flight) > _STEPS_AHEAD:
                self._in_flight.popleft().synchronize()
        elif len(self._sources) > _UPLOADS_AHEAD:
            crashes.synchronize(self.device)
            self._sources.clear()

    def fixed(self, dataset: Dataset, count: int, size: int, rank: int = 0, processes: int = 1) -> Iterator[Batch]:
        """One process's share of about `count` samples, `size` at a time. Every call gives the same, noise included."""
        steps = -(-min(count, dataset.info.count) // size)
        with Loader(dataset, 0, size, rank=rank, processes=processes) as loader:
            for share in islice(loader, steps):
                yield self._batch(share)

    def _batch(self, share: LocalBatch) -> Batch:
        latents, noise = (
            SampleRandom(self.upload(SampleRandom.at(derive_seed(purpose), torch.from_numpy(share.positions)).keys))
            for purpose in ("latents", "noise")
        )
        return Batch(self.samples(self.upload(share.samples), latents), self.labels(self.upload(share.labels)), noise)
