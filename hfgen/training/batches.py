"""From the loader to the batches that a method sees, on the device."""

import logging
import signal
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from hfgen.data.dataset import DataInfo, Dataset
from hfgen.data.loader import Loader, LocalBatch
from hfgen.data.records import Broken
from hfgen.errors import Interrupted
from hfgen.method import Batch, Progress
from hfgen.pipelines.drawing import from_bytes
from hfgen.runtime import crashes
from hfgen.runtime.precision import laid_out
from hfgen.runtime.randomness import SampleRandom, derive_seed
from hfgen.runtime.world import World
from hfgen.training.conditioner import Conditioner
from hfgen.training.fast.path import FastPath
from hfgen.training.latents import Latents
from hfgen.training.signals import StopSignals

log = logging.getLogger(__name__)

_STEPS_AHEAD, _UPLOADS_AHEAD = 2, 32
_PRINTED_NAMES = 100


class Batches:
    def __init__(
        self,
        data: DataInfo,
        seed: int,
        fast: FastPath,
        latents: Latents | None,
        are_pixels: bool,
        conditioner: Conditioner | None = None,
        keeps_pixels: bool = False,
    ) -> None:
        self.data, self.seed, self.fast, self.latents = data, seed, fast, latents
        self.device, self.are_pixels = fast.world.device, are_pixels
        self.conditioner, self.keeps_pixels = conditioner, keeps_pixels
        self._in_flight: deque[torch.Event] = deque()
        self._sources: list[Tensor] = []

    def for_phases(self, local: LocalBatch, progress: Progress, phases: Iterable[str]) -> dict[str, Batch]:
        """For each phase by name, the same samples with noise of its own."""
        slots = torch.from_numpy(local.positions - progress.samples)
        with self.fast.active():
            batch = self._batch(local, slots, self.seed, progress.step)
        return {
            name: replace(batch, random=self._random(slots, self.seed, "noise", name, progress.step)) for name in phases
        }

    def _samples(self, stored: Tensor, random: SampleRandom) -> Tensor:
        if self.latents:
            with self._encoding():
                stored = self.latents(stored, random, self.fast.choices.micro_batch)
        elif self.are_pixels:
            stored = from_bytes(stored)
        return laid_out(stored) if stored.ndim == 4 else stored

    def _encoding(self) -> AbstractContextManager[None]:
        """Some autoencoders overflow in fp16."""
        return self.fast.accelerator.autocast() if self.fast.precision == "bf16" else nullcontext()

    def _to_latents(self, pixels: Tensor) -> Tensor:
        assert self.latents
        space, vae = self.latents.space, self.latents.encoder.vae
        with self._encoding():
            return torch.cat([space.encode(vae, part) for part in pixels.split(self.fast.choices.micro_batch)])

    def _labels(self, stored: Tensor) -> Tensor | None:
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
        """One process's part of about `count` samples, `size` at a time. Every call gives the same, noise included."""
        steps = -(-min(count, dataset.info.count) // size)
        with Loader(dataset, 0, size, rank=rank, processes=processes) as loader:
            for local in islice(loader, steps):
                positions = torch.from_numpy(local.positions)
                batch = self._batch(local, positions)
                yield replace(batch, random=self._random(positions, "noise"))

    def _batch(self, local: LocalBatch, indices: Tensor, seed: int | None = None, step: int = 0) -> Batch:
        """Without a `seed` it is no batch of training, and none of its conditions is dropped."""
        latents_seed = ("latents",) if seed is None else (seed, "latents", step)
        stored, random = self.upload(local.samples), self._random(indices, *latents_seed)
        samples, labels = self._samples(stored, random), self._labels(self.upload(local.labels))
        pixels = from_bytes(stored) if self.latents and self.keeps_pixels else None
        if self.conditioner is None:
            return Batch(samples, labels, random, pixels=pixels)
        on_host = SampleRandom.at(derive_seed(*latents_seed, "conditions"), indices)
        to_latents = self._to_latents if self.latents else None
        labels, condition = self.conditioner(
            local.extras, stored, labels, on_host, self.upload, to_latents, seed is not None
        )
        return Batch(samples, labels, random, condition, pixels)

    def _random(self, indices: Tensor, *seed: int | str) -> SampleRandom:
        return SampleRandom(self.upload(SampleRandom.at(derive_seed(*seed), indices).keys))


class Prefetcher:
    """Hands each step its local batch, once all processes have theirs and none has a reason to stop."""

    def __init__(self, loader: Loader, signals: StopSignals, world: World) -> None:
        self.loader, self.signals, self.world = loader, signals, world
        self.broken: dict[str, Broken] = {}
        """What any process has skipped."""
        self._count(loader.dataset.source.broken)

    def next(self) -> LocalBatch:
        """The next one. An error is raised on all processes alike."""
        local, failure = None, None
        while True:
            try:
                local = local or self.loader.poll(0.2)
            except Exception as error:
                failure = error
            has_news = failure is not None or not self.loader.broken.empty()
            number, news, waiting = self.world.maxima(self.signals.received, has_news, local is None)
            if number:
                raise Interrupted(f"Stopped by {signal.Signals(int(number)).name}.", int(number))
            if news:
                found = [self.loader.broken.get() for _ in range(self.loader.broken.qsize())]
                reports = self.world.gather((failure, found))
                self._count(entry for _, entries in reports for entry in entries)
                for reported, _ in reports:
                    if reported is not None:
                        raise reported
            if local is not None and not waiting:
                return local

    def _count(self, entries: Iterable[Broken]) -> None:
        for entry in entries:
            if entry.name not in self.broken:
                self.broken[entry.name] = entry
                if len(self.broken) <= _PRINTED_NAMES:
                    log.warning(f"Skipping {entry.name}: {entry.reason}.")
                if len(self.broken) == _PRINTED_NAMES:
                    log.warning("Further broken files are only counted. `hfgen data inspect` names them all.")
        self.loader.dataset.check_broken(self.broken.values())
